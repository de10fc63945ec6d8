"""Other processes. Landlock closes /proc whole, so we hand the command the entries of its own."""

import errno
import os
import re
from contextlib import suppress
from functools import partial

from sandboxrun.linux.seccomp import Call, Handler

_ENTRY = re.compile(
    r"/proc/(self|thread-self|\d+)((?:/task/\d+)?"
    r"/(?:stat|statm|status|maps|smaps|smaps_rollup|cmdline|environ|comm|auxv|limits|cgroup|mounts|mountinfo|fd|task))/?"
)
_BY_PID = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
_ONE_PROCESS = {"setpriority": 0, "ioprio_set": 1}  # the first argument that makes the second a pid


def handlers(reaper: int) -> dict[str, Handler]:
    return dict.fromkeys((*_BY_PID, *_ONE_PROCESS), partial(_tune, reaper))


def open_entry(reaper: int, caller: int, path: str) -> int | None:
    """None for a path that is left to Landlock."""
    if not (entry := _ENTRY.fullmatch(path)):
        return None
    pid = _field(caller, b"Tgid:") if entry[1] == "self" else caller if entry[1] == "thread-self" else int(entry[1])
    fd = os.open(f"/proc/{pid}{entry[2]}", os.O_RDONLY)
    with suppress(OSError):
        if _is_inside(pid, reaper):
            return fd
    os.close(fd)
    raise PermissionError(errno.EACCES, path)


def open_files(reaper: int) -> set[str]:
    """What the run's descriptors lead to, in the words of /proc."""
    import psutil

    found = set()
    for process in psutil.Process(reaper).children(recursive=True):
        with suppress(OSError):
            for fd in os.listdir(folder := f"/proc/{process.pid}/fd"):
                with suppress(OSError):
                    found.add(os.readlink(f"{folder}/{fd}"))
    return found


def _tune(reaper: int, call: Call) -> int | None:
    """Limits and priorities, which any process may set for another of the same user."""
    if call.name in _ONE_PROCESS and call.number(0) != _ONE_PROCESS[call.name]:
        return errno.EPERM
    pid = call.number(call.name in _ONE_PROCESS)
    return None if pid == 0 or _is_inside(pid, reaper) else errno.EPERM


def _is_inside(pid: int, reaper: int) -> bool:
    while pid > 1:
        if (pid := _field(pid, b"PPid:")) == reaper:
            return True
    return False


def _field(pid: int, name: bytes) -> int:
    with open(f"/proc/{pid}/status", "rb") as status:
        return next(int(line[len(name) :]) for line in status if line.startswith(name))
