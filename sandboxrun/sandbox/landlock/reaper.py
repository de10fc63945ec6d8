"""The two forked processes: a reaper that outlives every descendant, and the command below it."""

import ctypes
import fcntl
import os
import select
import signal
import struct
import termios
from collections.abc import Callable
from contextlib import suppress

from sandboxrun.fs.tree import remove
from sandboxrun.linux import landlock, libc, seccomp
from sandboxrun.linux.libc import open_descriptors, pidfd_open
from sandboxrun.linux.process import Send, children_of, prepare_exec
from sandboxrun.linux.spawn import c_strings
from sandboxrun.sandbox.backends import SandboxPlan

_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_REAP_MS = 20


def run_reaper(start: Callable[[], object], kill_fd: int, status: int, temporary: str) -> None:
    """Start the command, and write its pid to `status`. Write its exit code there once all descendants are dead.

    A byte on `kill_fd` kills them all. Orphans become our children, so none escapes. They cannot signal us, since we
    count as outside the run.
    """
    supervisor = pidfd_open(os.getppid())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    libc.call("prctl", libc.PR_SET_CHILD_SUBREAPER, 1)
    libc.call("prctl", libc.PR_SET_PDEATHSIG, 0)  # we must outlive sandboxrun, to end the rest
    if not (command := os.fork()):
        start()
    for fd in set(open_descriptors()) - {supervisor, kill_fd, status}:
        with suppress(OSError):  # EBADF: the descriptor that read the list is closed
            os.close(fd)
    codes: dict[int, int] = {}
    try:
        os.write(status, b"%d\n" % command)
        poller = select.poll()
        for fd in (supervisor, kill_fd, pidfd_open(command)):
            poller.register(fd, select.POLLIN)
        while not poller.poll(_REAP_MS):
            _reap(command, codes, os.WNOHANG)
    finally:
        while alive := children_of([os.getpid()]):
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
            _reap(command, codes, 0)
        if select.select([supervisor], [], [], 0)[0]:  # sandboxrun has died, so it cannot clean up
            remove(temporary)
    os.write(status, b"%d\n" % codes[command])


def exec_command(plan: SandboxPlan, program: str, ruleset: int, code: bytes, release: int, send: Send) -> None:
    """Confine this process, send the seccomp listener, and exec the command once a byte arrives on `release`."""
    os.setsid()
    libc.call("prctl", libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    if plan.terminal is not None:
        fcntl.ioctl(next(filter(os.isatty, plan.streams)), termios.TIOCSCTTY, 0)
    prepare_exec(plan.streams, ())
    os.putenv("PATH", plan.environment.get("PATH", os.defpath))  # where execvpe looks
    argv = c_strings(plan.argv)
    environment = c_strings(f"{name}={value}" for name, value in plan.environment.items())
    _drop_capabilities()
    landlock.restrict_self(ruleset)
    listener = seccomp.install(code)
    send([listener])
    os.close(listener)
    if os.read(release, 1):
        os.chdir(plan.cwd)
        libc.call("execvpe", os.fsencode(program), argv, environment)
    os._exit(1)


def _reap(command: int, codes: dict[int, int], options: int) -> None:
    """Reap every dead child, and put the command's exit code in `codes`. Only the first wait uses `options`."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, options))[0]:
            options, code = os.WNOHANG, os.waitstatus_to_exitcode(ended[1])
            if ended[0] == command:
                codes.setdefault(command, 128 - code if code < 0 else code)


def _drop_capabilities() -> None:
    """Drop all capabilities. Once no_new_privs is set, not even root regains them from an exec."""
    with suppress(OSError):  # this fails after the last capability, or at once for an ordinary user
        for capability in range(64):
            libc.call("prctl", libc.PR_CAPBSET_DROP, capability, 0, 0, 0)
    libc.call("capset", ctypes.create_string_buffer(struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0)), bytes(24))
