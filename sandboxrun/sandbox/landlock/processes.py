"""Access to other processes. Landlock denies all of /proc, so we open the entries of the run's own processes."""

import errno
import os
import re
from contextlib import suppress

from sandboxrun.linux.listener import Call
from sandboxrun.linux.process import descendants, status_field

IOPRIO_WHO_PROCESS = 1
_ENTRY = re.compile(
    r"/proc/(self|thread-self|\d+)((?:/task/\d+)?"
    r"/(?:stat|statm|status|maps|smaps|smaps_rollup|cmdline|environ|comm|auxv|limits|cgroup|mounts|mountinfo|fd|task))/?"
)
_BY_PID = ("prlimit64", "sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler")
_ONE_PROCESS = {"setpriority": os.PRIO_PROCESS, "ioprio_set": IOPRIO_WHO_PROCESS}  # with these, a pid comes second
CALLS = (*_BY_PID, *_ONE_PROCESS)


def open_entry(reaper: int, caller: int, path: str) -> int | None:
    """Open a /proc entry of one of the run's processes. Return None for a path that is left to Landlock."""
    if not (entry := _ENTRY.fullmatch(path)):
        return None
    if entry[1] == "self":
        pid = status_field(caller, b"Tgid:")
    else:
        pid = caller if entry[1] == "thread-self" else int(entry[1])
    fd = os.open(f"/proc/{pid}{entry[2]}", os.O_RDONLY)
    with suppress(OSError):  # the process has ended, so access is denied
        if is_inside(pid, reaper):
            return fd
    os.close(fd)
    raise PermissionError(errno.EACCES, path)


def open_files(reaper: int) -> set[str]:
    """Return the link text in /proc of every descriptor that the run's processes have open."""
    found = set()
    for pid in descendants(reaper):
        with suppress(OSError):  # the process has ended
            for fd in os.listdir(folder := f"/proc/{pid}/fd"):
                with suppress(OSError):  # the descriptor has been closed
                    found.add(os.readlink(f"{folder}/{fd}"))
    return found


def check_target(reaper: int, call: Call) -> int | None:
    """Deny setting the limits or priority of a process outside the run, which the kernel allows within one user."""
    if call.name in _ONE_PROCESS and call.number(0) != _ONE_PROCESS[call.name]:
        return errno.EPERM
    pid = call.number(call.name in _ONE_PROCESS)
    return None if pid == 0 or is_inside(pid, reaper) else errno.EPERM


def is_inside(pid: int, reaper: int) -> bool:
    while pid > 1:
        if (pid := status_field(pid, b"PPid:")) == reaper:
            return True
    return False
