"""The two forked processes: a reaper that outlives every descendant, and the command below it."""

import ctypes
import fcntl
import os
import select
import signal
import struct
import termios
from collections.abc import Callable, Iterable
from contextlib import suppress

from sandboxrun.fs.tree import remove
from sandboxrun.linux import landlock, libc, seccomp
from sandboxrun.linux.libc import open_descriptors
from sandboxrun.linux.process import Send, children, prepare_exec
from sandboxrun.sandbox.backends import SandboxPlan

_CAPABILITY_VERSION = 0x20080522
_REAP_MS = 20


def run_reaper(start: Callable[[], object], orders: int, status: int, temporary: str) -> None:
    """Writes the command's pid to `status`, and its exit code once all are dead. A byte on `orders` ends them all.

    Orphans become our children, so none gets away. They cannot signal us, since we are outside their Landlock domain.
    """
    supervisor = os.pidfd_open(os.getppid())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    libc.call("prctl", libc.PR_SET_CHILD_SUBREAPER, 1)
    libc.call("prctl", libc.PR_SET_PDEATHSIG, 0)  # we must outlive sandboxrun, to end the rest
    if not (command := os.fork()):
        start()
    for fd in set(open_descriptors()) - {supervisor, orders, status}:
        with suppress(OSError):
            os.close(fd)
    codes: dict[int, int] = {}
    try:
        os.write(status, b"%d\n" % command)
        poller = select.poll()
        for fd in (supervisor, orders, os.pidfd_open(command)):
            poller.register(fd, select.POLLIN)
        while not poller.poll(_REAP_MS):
            _reap(command, codes, os.WNOHANG)
    finally:
        while alive := children(os.getpid()):
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
            _reap(command, codes, 0)
        if select.select([supervisor], [], [], 0)[0]:
            remove(temporary)
    os.write(status, b"%d\n" % codes[command])


def _reap(command: int, codes: dict[int, int], first: int) -> None:
    """`first` holds the options for the first wait; the others never block."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, first))[0]:
            first, code = os.WNOHANG, os.waitstatus_to_exitcode(ended[1])
            if ended[0] == command:
                codes.setdefault(command, 128 - code if code < 0 else code)


def become_command(plan: SandboxPlan, program: str, rules: int, code: bytes, gate: int, send: Send) -> None:
    """Confines this process, sends the listener, and waits for a byte on `gate`."""
    os.setsid()
    libc.call("prctl", libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    if plan.terminal is not None:
        fcntl.ioctl(next(filter(os.isatty, plan.streams)), termios.TIOCSCTTY, 0)
    prepare_exec(plan.streams, ())
    os.putenv("PATH", plan.environment.get("PATH", os.defpath))  # where execvpe looks
    argv, environment = _strings(plan.argv), _strings(f"{name}={value}" for name, value in plan.environment.items())
    _drop_capabilities()
    landlock.enter(rules)
    heard = seccomp.install_filter(code)
    send([heard])
    os.close(heard)
    if os.read(gate, 1):
        os.chdir(plan.cwd)
        libc.call("execvpe", os.fsencode(program), argv, environment)
    os._exit(1)


def _strings(texts: Iterable[str]) -> object:
    words = [*map(os.fsencode, texts), None]
    return (ctypes.c_char_p * len(words))(*words)


def _drop_capabilities() -> None:
    """With no new privileges, not even root gets them back from an exec."""
    libc.forbid_new_privileges()
    with suppress(OSError):  # ends past the last one, or at once for an ordinary user
        for capability in range(64):
            libc.call("prctl", libc.PR_CAPBSET_DROP, capability, 0, 0, 0)
    libc.call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), bytes(24))
