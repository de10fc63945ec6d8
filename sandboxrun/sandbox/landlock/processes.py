"""Other processes. Landlock closes /proc whole, so we hand the command the entries of its own."""

import errno
import os
import re
from functools import partial

from sandboxrun.sandbox.listener import Call, Handler

_ENTRY = re.compile(
    r"/proc/(self|thread-self|\d+)((?:/task/\d+)?"
    r"/(?:stat|statm|status|maps|smaps|smaps_rollup|cmdline|environ|comm|auxv|limits|cgroup|mounts|mountinfo|fd|task))/?"
)
_BY_PID = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
_ONE_PROCESS = {"setpriority": 0, "ioprio_set": 1}  # the first argument that makes the second a pid


def handlers(keeper: int) -> dict[str, Handler]:
    opening: dict[str, Handler] = dict.fromkeys(("open", "openat"), partial(_open, keeper))
    return opening | dict.fromkeys((*_BY_PID, *_ONE_PROCESS), partial(_tune, keeper))


def _open(keeper: int, call: Call) -> int | None:
    """Any other path goes on to Landlock, so nothing is gained by changing it after we have looked."""
    path_at = call.name == "openat"
    try:
        is_of_interest = call.read(call.arguments[path_at], 6) == b"/proc/"
    except OSError:
        return None
    if not is_of_interest or not (entry := _ENTRY.fullmatch(call.text(call.arguments[path_at]))):
        return None
    pid = _field(call.pid, b"Tgid:") if entry[1] == "self" else call.pid if entry[1] == "thread-self" else int(entry[1])
    fd = os.open(f"/proc/{pid}{entry[2]}", os.O_RDONLY)
    try:
        if not _is_inside(pid, keeper):
            return errno.EACCES
        call.give(fd, close_on_exec=bool(call.arguments[path_at + 1] & os.O_CLOEXEC))
    finally:
        os.close(fd)
    return 0


def _tune(keeper: int, call: Call) -> int | None:
    """Limits and priorities, which any process may set for another of the same user."""
    if call.name in _ONE_PROCESS and call.number(0) != _ONE_PROCESS[call.name]:
        return errno.EPERM
    pid = call.number(call.name in _ONE_PROCESS)
    return None if pid == 0 or _is_inside(pid, keeper) else errno.EPERM


def _is_inside(pid: int, keeper: int) -> bool:
    while pid > 1:
        if (pid := _field(pid, b"PPid:")) == keeper:
            return True
    return False


def _field(pid: int, name: bytes) -> int:
    with open(f"/proc/{pid}/status", "rb") as status:
        return next(int(line[len(name) :]) for line in status if line.startswith(name))
