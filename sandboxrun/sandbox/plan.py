"""All that a sandbox is to be, as one value."""

from typing import Literal

from msgspec import Struct

from sandboxrun.fs.mounts import Mount, Overlay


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


class Ending(Struct, frozen=True):
    """How the command ended."""

    exit_code: int
    cause: Literal["exit", "signal", "limit"] = "exit"  # `signal`: one sent to sandboxrun
