"""The command's signals, on a kernel whose Landlock does not keep them within the run.

We send those for another process ourselves, through a pidfd. If the call went on instead, the process could die after
our check, and one outside the run could get its pid.
"""

import errno
import os
import signal
from contextlib import suppress

from sandboxrun.linux import libc
from sandboxrun.linux.listener import Call
from sandboxrun.linux.process import descendants, status_field
from sandboxrun.sandbox.landlock.processes import is_inside

# For each call, the positions of the signal's number and of its siginfo_t. The first argument names the target.
_ARGUMENTS = {
    "kill": (1, None),
    "tkill": (1, None),
    "tgkill": (2, None),
    "rt_sigqueueinfo": (1, 2),
    "rt_tgsigqueueinfo": (2, 3),
    "pidfd_send_signal": (1, 2),
}
CALLS = (*_ARGUMENTS, "fcntl")
_SIGINFO_SIZE, _KILL_ROUNDS = 128, 10


def send(reaper: int, call: Call) -> int | None:
    own, target = status_field(call.pid, b"Tgid:"), call.number(0)
    itself = (0, own, -os.getpgid(own))
    if call.name == "fcntl":  # only F_SETOWN comes here, which names the process that gets SIGIO
        return None if call.number(2) in itself else errno.EPERM
    number_at, info_at = _ARGUMENTS[call.name]
    number = call.number(number_at)
    if call.name == "pidfd_send_signal":
        target = _pid_of(call, target)
    elif target in itself or target == call.pid:
        return None
    elif target < 0:
        return _send_to_group(reaper, own, -target, number) if call.name == "kill" else errno.EINVAL
    try:
        process = status_field(target, b"Tgid:")
    except FileNotFoundError:
        return errno.ESRCH
    if call.name == "tkill" and process == own:
        return libc.syscall("tgkill", own, target, number)
    address = call.arguments[info_at] if info_at else 0
    _send(reaper, process, number, call.read(address, _SIGINFO_SIZE).ljust(_SIGINFO_SIZE, b"\0") if address else None)
    return 0


def _pid_of(call: Call, pidfd: int) -> int:
    try:
        with open(f"/proc/{call.pid}/fdinfo/{pidfd}", "rb") as info:
            return next(int(line.split()[1]) for line in info if line.startswith(b"Pid:"))
    except FileNotFoundError, StopIteration:
        raise OSError(errno.EBADF, "not a pidfd") from None


def _send(reaper: int, pid: int, number: int, info: bytes | None = None) -> None:
    with libc.closing_fd(libc.pidfd_open(pid)) as pidfd:
        try:
            if not is_inside(pid, reaper):
                raise PermissionError(errno.EPERM, "outside the run")
        except FileNotFoundError:
            raise ProcessLookupError(errno.ESRCH, "the process has ended") from None
        libc.pidfd_send_signal(pidfd, number, info)


def _send_to_group(reaper: int, own: int, group: int, number: int) -> int:
    """Signal the run's processes in a process group, except the caller, and return 0 or an errno.

    As in `kill(-1, ...)`, the group number 1 means every process of the run.
    """
    reached: set[int] = set()
    for _ in range(_KILL_ROUNDS if number == signal.SIGKILL else 1):  # one of them may have forked meanwhile
        before = len(reached)
        for pid in descendants(reaper) - reached - {own}:
            with suppress(ProcessLookupError):
                if group in (1, os.getpgid(pid)):
                    _send(reaper, pid, number)
                    reached.add(pid)
        if len(reached) == before:
            break
    return 0 if reached else errno.ESRCH
