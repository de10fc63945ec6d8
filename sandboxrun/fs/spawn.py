"""Starting the host's programs. Importing subprocess costs more than a run spends in them."""

import _thread
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from sandboxrun.fs.durable import write_all

_NO_OUTPUT = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]


def _spawn(argv: Sequence[str], environ: Mapping[str, str], actions: Sequence[tuple[object, ...]]) -> int:
    return os.posix_spawn(argv[0], list(argv), environ, file_actions=actions, setsid=True, setsigdef=[signal.SIGPIPE])


def output_of(argv: Sequence[str], environ: Mapping[str, str], stdin: bytes = b"") -> tuple[int, bytes, bytes]:
    """The exit code, stdout and stderr. `argv[0]` is a path."""
    with (
        open(os.memfd_create("in"), "rb") as given,
        open(os.memfd_create("out"), "rb") as out,
        open(os.memfd_create("err"), "rb") as err,
    ):
        write_all(given.fileno(), stdin)
        os.lseek(given.fileno(), 0, os.SEEK_SET)
        pid = _spawn(argv, environ, [(os.POSIX_SPAWN_DUP2, f.fileno(), n) for n, f in enumerate((given, out, err))])
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


def detach(
    argv: Sequence[str], environ: Mapping[str, str], *, stdin: int | None = None, held: Sequence[int] = ()
) -> None:
    """Start a program that may outlive us. It has none of our streams, and copies of the `held` descriptors."""
    reading = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0) if stdin is None else (os.POSIX_SPAWN_DUP2, stdin, 0)
    closing = [(os.POSIX_SPAWN_CLOSE, fd) for fd in _inheritable() if fd > 2]
    pid = _spawn(argv, environ, [reading, *_NO_OUTPUT, *((os.POSIX_SPAWN_DUP2, fd, fd) for fd in held), *closing])
    _thread.start_new_thread(_reap, (pid,))


def _inheritable() -> Iterator[int]:
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.get_inheritable(fd):
                yield fd


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


@contextmanager
def closed_elsewhere(fds: Sequence[int]) -> Iterator[None]:
    """Another process holds these until the block ends, so that the slow last close is its to wait for.

    Closing an inotify instance takes over 10 ms, and unmounting an overlay grows with the files that were seen.
    """
    reader, writer = os.pipe()
    try:
        with suppress(OSError):
            detach(["/bin/cat"], {}, stdin=reader, held=fds)
        yield
    finally:
        os.close(reader)
        os.close(writer)
