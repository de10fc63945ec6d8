"""Pausing a tree of processes. A hostile one can wake another, so nothing that must be safe may rely on the pause."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandboxrun.linux.libc import closing_fd, pidfd_open, pidfd_send_signal
from sandboxrun.linux.process import children_of, of_each_thread, status_field

_STOP_SECONDS, _BLOCKED_SECONDS = 1.0, 0.005


@contextmanager
def paused(first: int) -> Iterator[None]:
    """Stop every descendant of a process until the block ends.

    Parents stop first and go on last, so that no shell sees its job as stopped. What was stopped already stays so.
    """
    family, parents, deadline = {first}, {first}, time.monotonic() + _STOP_SECONDS
    with ExitStack() as stack:
        while time.monotonic() < deadline:
            # At the end we look at all of them again, since an orphan moves to another parent.
            parents = children_of(parents) - family or children_of(family) - family
            if not parents:
                break
            family.update(parents)
            _wait_until_stopped([pid for pid in parents if _stop(pid, family, stack)])
        yield


def is_stopped(pid: int) -> bool:
    return b"T" in _states(pid)


def _stop(pid: int, family: set[int], stack: ExitStack) -> bool:
    with suppress(ProcessLookupError, FileNotFoundError):
        pidfd = stack.enter_context(closing_fd(pidfd_open(pid)))
        # Another process may have got the pid since it was listed.
        if status_field(pid, b"PPid:") in family and not is_stopped(pid):
            pidfd_send_signal(pidfd, signal.SIGSTOP)
            stack.callback(_resume, pidfd)
            return True
    return False


def _resume(pidfd: int) -> None:
    with suppress(ProcessLookupError):
        pidfd_send_signal(pidfd, signal.SIGCONT)


def _wait_until_stopped(pids: list[int]) -> None:
    """Wait for each thread. One that waits in vfork stops only after its child does, so that gets just a moment."""
    began = time.monotonic()
    for pid in pids:
        while busy := _states(pid) - {b"T", b"t", b"Z", b"X"}:
            if time.monotonic() - began > (_BLOCKED_SECONDS if busy == {b"D"} else _STOP_SECONDS / 4):
                break
            time.sleep(0.0001)


def _states(pid: int) -> set[bytes]:
    return {text.rpartition(b") ")[2][:1] for text in of_each_thread(pid, "stat")}
