"""What a sandbox of either back end offers, and the part of it that both share."""

import os
import socket
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress

from sandboxrun.sandbox.listener import Listener
from sandboxrun.sandbox.plan import SandboxPlan

MOUNTS_HINT = "if it needs files outside the repository, list their folder under `mounts` in the policy"


class Confined(ABC):
    """Being set up from the moment that it is made. The command starts at `release`."""

    plan: SandboxPlan
    view: int
    shims: int
    _opener: int

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self._resources = ExitStack()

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
        os.write(self._opener, b"!")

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
