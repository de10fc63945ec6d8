"""What a back end is given, what it must offer, and the list of back ends.

To add a back end, write a module with a subclass of `Sandbox`, and add it to `BACKENDS`.
"""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import cast

from msgspec import Struct

from sandboxrun.errors import NoIsolation, UsageError
from sandboxrun.linux.mounts import Bind, Mount, Overlay
from sandboxrun.linux.seccomp import Listener
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import Location

MOUNTS_HINT = "if it needs files outside the repository, list their folder under `mounts` in the policy"


class SandboxPlan(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    environment: dict[str, str]
    mounts: tuple[Mount, ...]
    streams: tuple[int, int, int]
    overlays: tuple[Overlay, ...] = ()  # mounted first, for binds to show
    ports: tuple[int, ...] = ()  # on the sandbox's loopback, answered from outside
    terminal: int | None = None  # the master of a pty that is among the streams
    intercepted_calls: tuple[str, ...] = ()  # system calls that wait for the sandbox's listener

    def written_folders(self) -> list[str]:
        """The host folders that take the command's writes."""
        views = tuple(overlay.target for overlay in self.overlays)
        writable = (mount.source for mount in self.mounts if isinstance(mount, Bind) and mount.writable)
        return [overlay.upper for overlay in self.overlays] + [path for path in writable if not path.startswith(views)]


class HostView(Struct, frozen=True):
    """What a back end needs to know of the host."""

    environ: Mapping[str, str]
    location: Location
    moves: dict[str, str]  # for a back end without mounts: where each folder that would be mounted really is


class Sandbox(ABC):
    """A sandbox that is being built from the moment that it is made. The command starts only at `release`."""

    shims = 0  # how many programs of our own are started before the command
    view: int  # a descriptor that is open on the workspace as the command sees it
    _release: int  # writing to this descriptor lets the command start

    def __init__(self, plan: SandboxPlan, host: HostView, workspace: str) -> None:
        """`workspace` is the host path of the tree that the command works in."""
        self.plan = plan
        self.listener: Listener | None = None
        self._resources = ExitStack()
        try:
            self._build(host, workspace)
        except BaseException:
            self.close()
            raise

    @staticmethod
    @abstractmethod
    def find_problem(host: HostView, *, thorough: bool) -> NoIsolation | None:
        """Say why this back end cannot work here. Unless `thorough`, look only for what is quick to find."""

    @abstractmethod
    def _build(self, host: HostView, workspace: str) -> None: ...

    @property
    @abstractmethod
    def pid(self) -> int:
        """The sandbox's first process, from which all others descend."""

    @abstractmethod
    def listen(self) -> list[socket.socket]:
        """A listening socket for each of the plan's ports. Call it once, before `release`."""

    @abstractmethod
    def signal(self, number: int) -> None:
        """To the command's process group, as a terminal would. SIGKILL ends every process."""

    @abstractmethod
    def wait(self) -> int:
        """The command's exit status, once every process of the sandbox is dead."""

    def fileno(self) -> int:
        """Readable once the command has ended."""
        return self._status.fileno()

    def release(self) -> None:
        os.write(self._release, b"!")

    def close(self) -> None:
        self._resources.close()

    def _own(self, fd: int) -> int:
        self._resources.callback(os.close, fd)
        return fd

    def _open_status(self) -> int:
        """Returns the end that the child writes to, for the caller to close."""
        reader, writer = os.pipe()
        self._status = self._resources.enter_context(open(reader, "rb", buffering=0))  # noqa: SIM115
        return writer

    def _signal_job(self, group: int, number: int) -> None:
        """To the terminal's foreground job if there is one, else to `group`."""
        with suppress(ProcessLookupError):
            job = 0 if self.plan.terminal is None else os.tcgetpgrp(self.plan.terminal)
            os.killpg(job or group, number)


class Backend(Struct, frozen=True):
    name: str  # as in `--isolation` and the report
    title: str  # as in messages
    sandbox_class: str  # its full name, so that only the back end in use is imported
    workspaces: tuple[str, ...]  # the preferred one first
    has_mounts: bool
    note: str  # what the command finds under it

    def load(self) -> type[Sandbox]:
        module, _, name = self.sandbox_class.rpartition(".")
        return cast("type[Sandbox]", getattr(__import__(module, fromlist=[name]), name))


# Runs try them in this order.
BACKENDS = (
    Backend(
        name="bwrap",
        title="bubblewrap",
        sandbox_class="sandboxrun.sandbox.bwrap.BubblewrapSandbox",
        workspaces=("overlay", "copy"),
        has_mounts=True,
        note="the workspace is at the repository's own path, and /tmp is private",
    ),
    Backend(
        name="landlock",
        title="Landlock",
        sandbox_class="sandboxrun.sandbox.landlock.sandbox.LandlockSandbox",
        workspaces=("copy",),
        has_mounts=False,
        note="the workspace and the home have other paths, and /tmp is closed in favour of $TMPDIR",
    ),
)
ISOLATION_CHOICES = ("auto", *(backend.name for backend in BACKENDS))
WORKSPACE_CHOICES = ("auto", "overlay", "copy")


class SandboxChoice(Struct, frozen=True):
    """The values of `--isolation` and `--workspace`."""

    isolation: str = "auto"
    workspace: str = "auto"

    def backends(self, policy: Policy) -> list[Backend]:
        """Return the back ends that both this choice and the policy permit."""
        named = [backend for backend in BACKENDS if self.isolation in ("auto", backend.name)]
        if not (permitted := [backend for backend in named if policy.isolation.value in ("auto", backend.name)]):
            problem = f"the policy says `isolation: {policy.isolation.value}`"
            raise UsageError(problem, f"leave out --isolation {self.isolation}")
        if not (able := [backend for backend in permitted if self.workspace in ("auto", *backend.workspaces)]):
            problem = f"{permitted[0].title} cannot use the {self.workspace} workspace"
            raise UsageError(problem, f"leave out --workspace {self.workspace}")
        return able
