"""The one place that forks. A child hands descriptors or an error back, and never returns into our code."""

import os
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from sandboxrun.fs import libc

_PR_SET_PDEATHSIG = 1
Send = Callable[[list[int]], object]


class ChildFailed(Exception):
    """`stage` is what the child was doing."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(f"{stage}: {reason}")
        self.stage, self.reason = stage, reason


class Child:
    def __init__(self, work: Callable[[Send], object]) -> None:
        """`work` runs in a copy of this process with one thread. It may exec."""
        self._ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            return
        try:
            os.setsid()  # out of reach of the terminal's Ctrl-C, which we forward ourselves
            libc.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                work(lambda fds: socket.send_fds(theirs, [b"\0"], fds))
        except BaseException as error:
            stage = "".join(getattr(error, "__notes__", ["start"])[:1])
            theirs.send(os.fsencode(f"{stage}\0{getattr(error, 'strerror', None) or error}"))
        finally:
            os._exit(0)

    def receive(self) -> list[int]:
        """What it sends next. Nothing once it has ended or called exec. A child that failed is reaped."""
        message, fds, _, _ = socket.recv_fds(self._ours, 4096, 250)
        for fd in fds:
            os.set_inheritable(fd, False)
        if message == b"\0":
            return fds
        self._ours.close()
        if message:
            self.reap()
            raise ChildFailed(*os.fsdecode(message).split("\0", 1))
        return []

    def reap(self) -> int:
        self._ours.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def prepare_exec(streams: tuple[int, int, int], passed: Iterable[int]) -> None:
    """Leave the next program only these descriptors, and the signal handling that a shell would give it."""
    for target, source in enumerate([os.dup(fd) for fd in streams]):
        os.dup2(source, target)
    keep = {0, 1, 2, *passed}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own descriptor
            os.set_inheritable(fd, fd in keep)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        libc.call("signal", int(number), None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def children(pid: int) -> list[int]:
    """Of a process with one thread."""
    with suppress(FileNotFoundError), open(f"/proc/{pid}/task/{pid}/children", "rb") as listing:
        return [int(child) for child in listing.read().split()]
    return []
