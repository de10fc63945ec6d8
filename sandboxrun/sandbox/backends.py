"""What a back end is given, what it must offer, and the list of back ends.

To add a back end, write a module with a subclass of `Sandbox`, and add it to `BACKENDS`.
"""

import os
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import cast

from msgspec import Struct

from sandboxrun.errors import NoIsolation, UsageError
from sandboxrun.linux.listener import Listener
from sandboxrun.linux.mounts import Bind, Mount, Overlay, TcpServer
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import Location
lazy from sandboxrun.network.ingress import Approaches

MOUNTS_HINT = "if it needs files outside the repository, use `sandboxrun allow mount PATH`, or `mounts` in a policy"
LISTENER_HINT = "run where no other seccomp listener is in place; under WSL, set networkingMode=nat in .wslconfig"


class SandboxPlan(Struct, frozen=True):
    argv: tuple[str, ...]
    cwd: str
    environment: dict[str, str]
    mounts: tuple[Mount, ...]
    streams: tuple[int, int, int]
    overlays: tuple[Overlay, ...] = ()  # are mounted first, so that binds can show them
    ports: tuple[int, ...] = ()  # ports of the sandbox's loopback that we serve from outside
    terminal: int | None = None  # the master of a pty that is among the streams
    intercepted_calls: tuple[str, ...] = ()  # system calls that wait for the sandbox's listener

    def written_folders(self) -> list[str]:
        """Return the host folders that receive the command's writes."""
        views = tuple(overlay.target for overlay in self.overlays)
        writable = (mount.source for mount in self.mounts if isinstance(mount, Bind) and mount.writable)
        uppers = [overlay.upper for overlay in self.overlays]
        return uppers + [path for path in writable if not path.startswith(views)]


class HostView(Struct, frozen=True):
    """What a back end needs to know of the host."""

    environ: Mapping[str, str]
    location: Location
    moves: dict[str, str]  # for a back end without mounts: where each folder that would be mounted really is


class Sandbox(ABC):
    """A sandbox, whose construction begins when the object is made. The command starts only at `release`."""

    shims = 0  # how many programs of our own are started before the command
    shares_network = False  # whether the command's servers listen on the host's own loopback
    view: int  # a descriptor that is open on the workspace as the command sees it
    picked: int | None = None  # for `drop_cached_names`, if that is an overlay
    pid: int  # the first process, from which all others descend; it is known once `listen` has returned
    _pgid: int  # the command's process group
    _release: int  # writing to this descriptor lets the command start

    def __init__(self, plan: SandboxPlan, host: HostView, workspace: str) -> None:
        """Begin to build the sandbox. `workspace` is the host path of the tree that the command works in."""
        self.plan = plan
        self.listener: Listener | None = None
        self._stack = ExitStack()
        try:
            self._build(host, workspace)
        except BaseException:
            self.close()
            raise

    @staticmethod
    @abstractmethod
    def find_problem(host: HostView, *, has_overlay: bool) -> NoIsolation | None:
        """Return the reason why this back end cannot work on this host, or None if none is found.

        With `has_overlay`, the caller is about to mount an overlay, so problems that this would reveal are not probed.
        """

    @abstractmethod
    def _build(self, host: HostView, workspace: str) -> None: ...

    @abstractmethod
    def listen(self) -> list[socket.socket]:
        """Return a listening socket for each of the plan's ports. Call this once, before `release`."""

    @abstractmethod
    def publish(self, ports: Sequence[int]) -> Approaches:
        """Return the way to the command's servers on these ports, for any thread. Call this once, after `listen`."""

    @abstractmethod
    def servers(self) -> set[TcpServer]:
        """Return the TCP sockets that listen inside now."""

    @abstractmethod
    def kill(self) -> None:
        """Kill every process of the sandbox, without waiting for them to die."""

    @abstractmethod
    def wait(self) -> int:
        """Wait until every process of the sandbox is dead, and return the command's exit code."""

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when the command has ended."""
        return self._status.fileno()

    def release(self) -> None:
        os.write(self._release, b"!")

    def send_signal(self, number: int) -> None:
        """Signal the foreground job, as a terminal would, or else the command's process group. SIGKILL kills all."""
        if number == signal.SIGKILL:
            self.kill()
            return
        with suppress(ProcessLookupError):
            job = 0 if self.plan.terminal is None else os.tcgetpgrp(self.plan.terminal)
            os.killpg(job or self._pgid, number)

    def close(self) -> None:
        self._stack.close()

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _open_status(self) -> int:
        """Open the status pipe and return its write end, which the caller must close."""
        reader, writer = os.pipe()
        self._status = self._stack.enter_context(open(reader, "rb", buffering=0))  # noqa: SIM115
        return writer


class Backend(Struct, frozen=True):
    name: str  # as in `--isolation` and the report
    title: str  # as in messages
    sandbox_class: str  # its full name, so that only the back end in use is imported
    workspaces: tuple[str, ...]  # the preferred one first
    has_mounts: bool
    note: str  # tells the user what the command will find inside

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
        permitted = [backend for backend in named if policy.isolation.value in ("auto", backend.name)]
        if not permitted:
            problem = f"the policy says `isolation: {policy.isolation.value}`"
            raise UsageError(problem, f"leave out --isolation {self.isolation}")
        able = [backend for backend in permitted if self.workspace in ("auto", *backend.workspaces)]
        if not able:
            problem = f"{permitted[0].title} cannot use the {self.workspace} workspace"
            raise UsageError(problem, f"leave out --workspace {self.workspace}")
        return able
