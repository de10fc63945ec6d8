"""Helper processes: forked copies of this one, and programs of the host. Every wait for one has a deadline."""

import _thread
import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.linux import libc
from sandboxrun.linux.libc import closing_fd, is_readable, memory_file, open_descriptors, pidfd_open
from sandboxrun.linux.spawn import Action, spawn

HELPER_SECONDS = 60  # for a forked helper to answer
PROGRAM_SECONDS = 600  # for a program of the host, such as git on a very large repository
type Send = Callable[[list[int]], object]
_NO_OUTPUT = [("open", fd, b"/dev/null", os.O_WRONLY, 0) for fd in (1, 2)]


class ChildFailed(Exception):
    """A forked helper raised an error. `stage` is the error's first note, which says what the helper was doing."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(f"{stage}: {reason}" if stage else reason)
        self.stage, self.reason = stage, reason


class Child:
    """A forked helper. It hands descriptors or an error back, and never returns into the code that forked it."""

    def __init__(self, work: Callable[[Send], object]) -> None:
        """Fork, and run `work` in the child, which has only one thread. `work` may call exec."""
        self._ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._exit_code: int | None = None
        parent = os.getpid()
        self.pid = _fork()
        if self.pid:
            theirs.close()
            return
        try:
            os.setsid()  # out of reach of the terminal's Ctrl-C, which we forward ourselves
            libc.call("prctl", libc.PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                work(partial(_send_descriptors, theirs))
        except BaseException as error:
            stage = "".join(getattr(error, "__notes__", [])[:1])
            theirs.send(os.fsencode(f"{stage}\0{getattr(error, 'strerror', None) or error}"))
        finally:
            os._exit(0)

    def receive(self) -> list[int] | None:
        """Return the descriptors that the helper sends next, or None once it has ended or called exec."""
        if not is_readable(self._ours.fileno(), HELPER_SECONDS):
            self._exit_code = -signal.SIGKILL
            raise _kill_overdue(self.pid, "a helper process", HELPER_SECONDS)
        message, fds, _, _ = socket.recv_fds(self._ours, 4096, 250)
        for fd in fds:
            os.set_inheritable(fd, False)
        if message == b"\0":
            return fds
        self._ours.close()
        if message:
            self.reap()
            raise ChildFailed(*os.fsdecode(message).split("\0", 1))
        return None

    def descriptors(self) -> list[int]:
        """Return the descriptors that the helper sends next, and raise if it ends without sending any."""
        if (fds := self.receive()) is None:
            raise HostError(f"a helper process died with the code {self.reap()}", "check free memory, and try again")
        return fds

    def reap(self) -> int:
        """Wait for the helper to end, and return its exit code, which is negative for a signal."""
        self._ours.close()
        if self._exit_code is None:
            self._exit_code = _wait_for(self.pid, "a helper process", HELPER_SECONDS)
        return self._exit_code

    def abandon(self) -> None:
        """Kill the helper, and do not wait for it to end."""
        self._ours.close()
        if self._exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            _reap_later(self.pid)

    def kill(self) -> None:
        if self._exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
        self.reap()


def _fork() -> int:
    """Fork, and silence the warning that Python gives when a process with threads forks.

    Under `-W error` that warning is raised after the fork, so the parent would never learn the child's pid.
    """
    if warnings := sys.modules.get("warnings"):  # until that is loaded, nobody can have asked for errors
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)
    return os.fork()


def _send_descriptors(channel: socket.socket, fds: Sequence[int]) -> None:
    """Do what `socket.send_fds` does. That may import a module, which a new seccomp filter would block for ever."""
    channel.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))])


def prepare_exec(streams: tuple[int, int, int], passed: Iterable[int]) -> None:
    """Leave the next program only these descriptors, and the signal handling that a shell would give it."""
    for target, source in enumerate([os.dup(fd) for fd in streams]):
        os.dup2(source, target)
    keep = {0, 1, 2, *passed}
    for fd in open_descriptors():
        with suppress(OSError):  # EBADF: the descriptor that read the list is closed
            os.set_inheritable(fd, fd in keep)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        libc.call("signal", int(number), None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def children_of(parents: Iterable[int]) -> set[int]:
    return {int(pid) for parent in parents for text in of_each_thread(parent, "children") for pid in text.split()}


def descendants(pid: int) -> set[int]:
    found, parents = set[int](), {pid}
    while parents := children_of(parents) - found:
        found |= parents
    return found


def of_each_thread(pid: int, name: str) -> Iterator[bytes]:
    """Yield the content of a file of /proc for each thread of a process."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/{name}"
            with suppress(FileNotFoundError, ProcessLookupError), open(path, "rb", buffering=0) as file:
                yield file.read()


def status_field(pid: int, name: bytes) -> int:
    """Return a number from /proc/PID/status. `name` includes the colon."""
    with open(f"/proc/{pid}/status", "rb") as status:
        return next(int(line[len(name) :]) for line in status if line.startswith(name))


def output_of(
    argv: Sequence[str], environ: Mapping[str, str], stdin: bytes = b"", stdout: int | None = None
) -> tuple[int, bytes, bytes]:
    """Run the program at the path `argv[0]`, and return its exit code, its output and its error output.

    With `stdout`, the output goes to that descriptor instead of being returned.
    """
    with memory_file(stdin) as given, memory_file() as out, memory_file() as err:
        streams = (given.fileno(), out.fileno() if stdout is None else stdout, err.fileno())
        pid = spawn(argv, environ, [("dup2", fd, number) for number, fd in enumerate(streams)])
        code = _wait_for(pid, os.path.basename(argv[0]), PROGRAM_SECONDS)
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


def detach(
    argv: Sequence[str], environ: Mapping[str, str], *, stdin: int | None = None, held: Sequence[int] = ()
) -> None:
    """Start a program that may outlive us. It gets copies of the `held` descriptors, and none of our streams."""
    reading = ("open", 0, b"/dev/null", os.O_RDONLY, 0) if stdin is None else ("dup2", stdin, 0)
    actions: list[Action] = [reading, *_NO_OUTPUT]
    actions += (("dup2", fd, fd) for fd in held)
    for fd in open_descriptors():
        with suppress(OSError):  # EBADF: the descriptor has been closed since it was listed
            if fd > 2 and os.get_inheritable(fd):
                actions.append(("close", fd))
    _reap_later(spawn(argv, environ, actions))


@contextmanager
def closed_in_background(fds: Sequence[int]) -> Iterator[None]:
    """Have another process hold the descriptors until the block ends, so that it waits for the slow last close.

    Closing an inotify instance takes over 10 ms, and unmounting an overlay takes longer the more files were seen.
    """
    reader, writer = os.pipe()
    with closing_fd(writer), closing_fd(reader):
        with log.best_effort("start a process to close descriptors"):
            detach(["/bin/cat"], {}, stdin=reader, held=fds)
        yield


def _wait_for(pid: int, name: str, seconds: float) -> int:
    """Reap a child that leads a process group, and return its exit code. Past the deadline, kill it and raise."""
    with closing_fd(pidfd_open(pid)) as pidfd:
        if not is_readable(pidfd, seconds):
            raise _kill_overdue(pid, name, seconds)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _kill_overdue(pid: int, name: str, seconds: float) -> HostError:
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):  # it had not made its own process group yet
        os.killpg(pid, signal.SIGKILL)
    _reap_later(pid)  # a process that waits for a dead disk cannot be killed at once
    return HostError(f"{name} did not answer within {seconds:g} seconds", "check the machine's load and its disks")


def _reap_later(pid: int) -> None:
    def reap() -> None:
        with suppress(ChildProcessError):  # the program that embeds us reaps all of its children itself
            os.waitpid(pid, 0)

    _thread.start_new_thread(reap, ())
