"""Stand between the product and the calls by which it changes a filesystem."""

import errno
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

from sandboxrun.linux import libc

from .fixture import forked

CALLS = "open write sendfile ftruncate fsync rename link symlink mknod mkdir rmdir unlink chmod chown utime"
CALLS += " setxattr removexattr"
# These calls into the C library change no file.
HARMLESS = ("posix_spawn_", "posix_spawnattr_", "sigaddset", "fstatfs")
HARMLESS_SYSCALLS = [libc.syscall_number(name) for name in ("memfd_create", "pidfd_open")]
KILLED = 9


@contextmanager
def intercepted(hook):
    """`hook(name, arguments)` runs before each call. An `open` counts where it creates a file."""

    def wrap(name, real):
        def call(*arguments, **options):
            if name == "call":
                if not (
                    arguments[0].startswith(HARMLESS)
                    or (arguments[0] == "syscall" and arguments[1] in HARMLESS_SYSCALLS)
                ):
                    hook(arguments[0], arguments[1:])
            elif name != "open" or arguments[1] & os.O_CREAT:
                hook(name, arguments)
            return real(*arguments, **options)

        return call

    with ExitStack() as stack:
        for module, name in [(libc, "call"), *((os, name) for name in CALLS.split())]:
            stack.enter_context(mock.patch.object(module, name, wrap(name, getattr(module, name))))
        yield


def at_call(number, fault):
    """A hook that runs `fault` before that call, counted from 0. Its `calls` says how many it has seen."""

    def hook(name, arguments):
        hook.calls += 1
        if hook.calls == number + 1:
            fault()

    hook.calls = 0
    return hook


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def killed_at(number, action):
    """False where the action ended before making that many calls."""

    def child():
        with intercepted(at_call(number, lambda: os._exit(KILLED))):
            action()

    return forked(child) == KILLED


def killed_before_commit(action):
    assert forked(lambda: action(record=lambda: os._exit(KILLED))) == KILLED


def no_rename_flags(name, arguments):
    """A hook that answers as NFS does."""
    if name == "renameat2":
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
