"""Recording each program that starts in a sandbox, and denying those that the policy forbids."""

import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
lazy import resource

from msgspec import Struct

from sandboxrun import log
from sandboxrun.judge.findings import Finding, limit_reached
from sandboxrun.judge.remarks import NO_EXIT_CODES, TOO_MANY_AT_ONCE
from sandboxrun.linux.libc import AT_FDCWD, pidfd_open
from sandboxrun.linux.listener import Call
from sandboxrun.linux.process import status_field
from sandboxrun.policy.schema import Policy
from sandboxrun.sandbox.supervisor import Supervisor
lazy from sandboxrun.judge.commands import judge_command

EXEC_CALLS = ("execve", "execveat")
MAX_RECORDED = 20_000
PIDFD_GET_INFO, PIDFD_INFO_SIZE_VER0, PIDFD_INFO_EXIT = 0xC040FF0B, 64, 8
_MAX_ARGUMENTS, _RECORDED_CHARACTERS = 8192, 4096
_COLLECT_EVERY = 64
_FEW_WAITING, _RESERVED_DESCRIPTORS = 128, 900  # the proxy needs most of the usual 1,024
_MAX_REPORTED = 100


class Program(Struct, frozen=True, gc=False):
    argv: tuple[str, ...]
    exit_code: int | None = None


# A gate tells whether a program may start. It gets the path, the arguments, and whether the program is implied:
# either the command itself, or the interpreter of a script that has just been allowed.
type Gate = Callable[[str, tuple[str, ...], bool], bool]


class ProgramRecorder:
    def __init__(self, shims: int, gate: Gate | None) -> None:
        """Prepare to record programs, except the first `shims`, which are our own way of starting the command."""
        self.started: list[Program] = []
        self.missing: dict[str, None] = {}  # the paths of execs that found no file
        self.gaps: set[str] = set()
        self._shims, self._gate = shims, gate
        self._last = (0, "", True)  # the pid and path of the previous exec, and whether it was allowed
        self._waiting: dict[int, int] = {}  # the position in `started` for each pidfd
        self._reaped = select.poll()

    def on_exec(self, call: Call) -> int | None:
        args = call.arguments if call.name == "execveat" else (AT_FDCWD, *call.arguments)
        folder, path_at, argv_at = args[:3]
        try:
            path = call.path(folder, path_at)
            if not self._exists(call, path):
                return None
            argv = _arguments(call, argv_at)
        except OSError:
            self.gaps.add("programs whose arguments could not be read")
            return errno.EACCES if self._gate else None
        if self._shims:
            self._shims -= 1
            return None
        pid, previous, was_allowed = self._last
        script = argv[1] if len(argv) > 1 else ""
        is_implied = not pid or (pid == call.pid and was_allowed and script != "" and previous.endswith(script))
        is_allowed = not self._gate or self._gate(path, argv, is_implied)
        log.debug(f"{'started' if is_allowed else 'denied'} {path}")
        if is_allowed or was_allowed or pid != call.pid:  # otherwise a denied PATH search is trying its next folder
            self._record(call.pid, argv, is_allowed)
        self._last = (call.pid, path, is_allowed)
        return None if is_allowed else errno.EACCES

    def _exists(self, call: Call, path: str) -> bool:
        """Tell whether the file may exist. A PATH search tries every folder, and its misses are not programs."""
        try:
            os.close(call.open_path(path))
        except FileNotFoundError, NotADirectoryError:
            if path.startswith(("/proc/", "/dev/fd/", "/memfd:")) or path.endswith(" (deleted)"):
                return True  # only the caller can resolve these
            if len(self.missing) < MAX_RECORDED:
                self.missing[path] = None
            return False
        except OSError:  # the file may well exist, so the gate must see it
            return True
        return True

    def _record(self, pid: int, argv: tuple[str, ...], is_allowed: bool) -> None:
        if len(self.started) >= MAX_RECORDED:
            self.gaps.add(f"programs after the first {MAX_RECORDED:,} are not listed")
            return
        self.started.append(Program(_shortened(argv)))
        if len(self._waiting) % _COLLECT_EVERY == _COLLECT_EVERY - 1:
            self._collect(fd for fd, _ in self._reaped.poll(0))
        if is_allowed and len(self._waiting) >= _FEW_WAITING and len(self._waiting) >= _spare_descriptors():
            self._collect(fd for fd, _ in self._reaped.poll(0))
            self.gaps.add(TOO_MANY_AT_ONCE)
        elif is_allowed:
            with suppress(OSError):  # the process is already gone, so its exit code stays unknown
                fd = _open_process(pid)
                self._waiting[fd] = len(self.started) - 1
                self._reaped.register(fd, select.POLLHUP)

    def _collect(self, fds: Iterable[int]) -> None:
        for fd in list(fds):
            position = self._waiting.pop(fd)
            self.started[position] = program = Program(self.started[position].argv, _exit_code(fd))
            if program.exit_code is None:
                self.gaps.add(NO_EXIT_CODES)
            self._reaped.unregister(fd)
            os.close(fd)

    def close(self) -> None:
        """Collect the remaining exit codes. Call this once every process is gone."""
        self._collect(self._waiting)


def recorded_commands(programs: Sequence[Program]) -> list[tuple[str, ...]] | None:
    """Return the arguments of every program that ran, or None if there were too many to record."""
    return [program.argv for program in programs] if len(programs) < MAX_RECORDED else None


def command_gate(policy: Policy, supervisor: Supervisor) -> Gate | None:
    """Enforce `commands` and `limits.commands`, on the listener's thread. Return None if the policy has neither."""
    if not policy.controls_programs:
        return None
    limit, numbers = policy.limits.commands, count()
    reported: set[Finding] = set()

    def gate(path: str, argv: tuple[str, ...], is_implied: bool) -> bool:
        if finding := judge_command(policy, path, argv, is_wrapped=is_implied):
            if finding not in reported and len(reported) < _MAX_REPORTED:
                reported.add(finding)
                supervisor.report(finding)
        elif limit and next(numbers) > limit.value:
            supervisor.stop(finding := limit_reached(limit))
        return finding is None

    return gate


def _arguments(call: Call, address: int) -> tuple[str, ...]:
    argv: list[str] = []
    while address and len(argv) < _MAX_ARGUMENTS:
        for (pointer,) in struct.iter_unpack("Q", call.read(address + 8 * len(argv), 128)):
            if not pointer:
                return tuple(argv)
            argv.append(call.text(pointer))
    return tuple(argv)


def _shortened(argv: tuple[str, ...]) -> tuple[str, ...]:
    """Shorten a command line by whole arguments, because redaction would not recognise half of a secret."""
    room = _RECORDED_CHARACTERS
    for position, argument in enumerate(argv):
        room -= len(argument) + 1
        if room < 0:
            return (*argv[:position], "…")
    return argv


@cache
def _spare_descriptors() -> int:
    """Raise our own limit on descriptors, which the running command does not share. Return how many are spare."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return limit - _RESERVED_DESCRIPTORS


def _open_process(thread: int) -> int:
    try:
        return pidfd_open(thread)
    except OSError:  # pidfd_open accepts only the main thread
        return pidfd_open(status_field(thread, b"Tgid:"))


def _exit_code(pidfd: int) -> int | None:
    info = bytearray(struct.pack("Q", PIDFD_INFO_EXIT).ljust(PIDFD_INFO_SIZE_VER0, b"\0"))
    with suppress(OSError):  # older kernels lack this ioctl, which the caller reports as a gap
        fcntl.ioctl(pidfd, PIDFD_GET_INFO, info)
        if info[0] & PIDFD_INFO_EXIT:
            code = os.waitstatus_to_exitcode(struct.unpack_from("i", info, 60)[0])
            return 128 - code if code < 0 else code
    return None
