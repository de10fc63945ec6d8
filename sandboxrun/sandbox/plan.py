"""All that a sandbox is to be, as one value."""

from typing import Literal

from msgspec import Struct

from sandboxrun.fs.mounts import Bind, Mount, Overlay


class SandboxPlan(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    environment: dict[str, str]
    mounts: tuple[Mount, ...]
    streams: tuple[int, int, int]
    overlays: tuple[Overlay, ...] = ()  # mounted first, for binds to show
    ports: tuple[int, ...] = ()  # on the sandbox's loopback, answered from outside
    terminal: int | None = None  # the master of a pty that is among the streams
    heard_calls: tuple[str, ...] = ()  # system calls that wait for the sandbox's listener

    def written_folders(self) -> list[str]:
        """The host folders that take the command's writes."""
        views = tuple(overlay.target for overlay in self.overlays)
        writable = (mount.source for mount in self.mounts if isinstance(mount, Bind) and mount.writable)
        return [overlay.upper for overlay in self.overlays] + [path for path in writable if not path.startswith(views)]


class Ending(Struct, frozen=True):
    """How the command ended."""

    exit_code: int
    cause: Literal["exit", "signal", "limit"] = "exit"  # `signal`: one sent to sandboxrun
