"""Landlock's access rights and rulesets, and what this kernel's Landlock really enforces.

Kernels with backports report a version that promises too much. So we never ask for it, and try each right instead.
"""

import errno
import fcntl
import os
import stat
import struct
import termios
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

from sandboxrun.errors import NoIsolation
from sandboxrun.linux import libc
from sandboxrun.linux.process import Child

# These are the kernel's LANDLOCK_ACCESS_FS_* rights, without that prefix.
_EXECUTE, _WRITE_FILE, _READ_FILE, READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK, _REFER, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 13, 1 << 14, 1 << 15
_REQUIRED_RIGHTS = (_REFER << 1) - 1  # all that Linux 5.19 has
_ALL_NET_RIGHTS = 3  # LANDLOCK_ACCESS_NET_BIND_TCP | LANDLOCK_ACCESS_NET_CONNECT_TCP
_ALL_SCOPES = 3  # LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | LANDLOCK_SCOPE_SIGNAL
LANDLOCK_RULE_PATH_BENEATH = 1

READ = _EXECUTE | _READ_FILE | READ_DIR
WRITE = (_REQUIRED_RIGHTS | _TRUNCATE | _IOCTL_DEV) & ~(_MAKE_CHAR | _MAKE_BLOCK)
OUTPUT = _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
DEVICE = OUTPUT | _READ_FILE

# For each protection, a harmless action that it forbids to a process which may only read /dev/null.
_PROBES: dict[str, Callable[[], object]] = {
    "reading": lambda: os.open("/dev/zero", os.O_RDONLY),
    "writing": lambda: os.open("/dev/null", os.O_WRONLY),
    "truncation": lambda: os.truncate("/proc/self/comm", 0),
    "device ioctls": lambda: fcntl.ioctl(os.open("/dev/null", os.O_RDONLY), termios.TCGETS),
    "signals": lambda: os.kill(os.getppid(), 0),
}
_NEWER_KERNEL = "use Linux 6.1 or later"


def diagnose() -> NoIsolation | None:
    """Return the reason why this kernel's Landlock cannot confine a command, if there is one."""
    refusal = _refusal(_REQUIRED_RIGHTS)
    if refusal == errno.EOPNOTSUPP:
        return NoIsolation("Landlock is switched off", "add `landlock` to the kernel's `lsm=` boot parameter")
    if refusal == errno.EINVAL:
        return NoIsolation("this kernel's Landlock cannot let files move between folders", _NEWER_KERNEL)
    if refusal:
        hint = f"{_NEWER_KERNEL}, and in a container a seccomp profile that allows the landlock_* calls"
        return NoIsolation("Landlock is not available", hint)
    if not {"reading", "writing"} <= enforced():
        return NoIsolation("this kernel's Landlock does not protect files", _NEWER_KERNEL)
    if not os.path.exists("/proc/thread-self/children"):
        problem = "this kernel does not list a process's children, so daemons could outlive a run"
        return NoIsolation(problem, "use a kernel with CONFIG_PROC_CHILDREN")
    return None


@cache
def enforced() -> frozenset[str]:
    """Return the protections that were seen to work, by the keys of `_PROBES`. Seccomp must stand in for the rest."""

    def probe(_: object) -> None:
        before = list(map(_is_denied, _PROBES.values()))
        restrict_self(create_ruleset({"/dev/null": _READ_FILE}))
        after = map(_is_denied, _PROBES.values())
        os._exit(sum(1 << bit for bit, is_denied in enumerate(after) if is_denied and not before[bit]))

    seen = max(Child(probe).reap(), 0)
    return frozenset(name for bit, name in enumerate(_PROBES) if seen & 1 << bit)


def create_ruleset(access: Mapping[str, int]) -> int:
    """Return a ruleset that grants these rights by path. It allows no TCP port: we bind and connect for the command."""
    known = _REQUIRED_RIGHTS | sum(right for right in (_TRUNCATE, _IOCTL_DEV) if not _refusal(right))
    net = 0 if _refusal(0, _ALL_NET_RIGHTS) else _ALL_NET_RIGHTS
    scopes = 0 if _refusal(0, 0, _ALL_SCOPES) else _ALL_SCOPES
    ruleset = _empty_ruleset(known, net, scopes)
    for path, rights in access.items():
        with suppress(OSError), libc.closing_fd(os.open(path, os.O_PATH)) as fd:  # a missing path or pipe needs no rule
            granted = known & (rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & (DEVICE | _EXECUTE))
            libc.syscall("landlock_add_rule", ruleset, LANDLOCK_RULE_PATH_BENEATH, struct.pack("=Qi", granted, fd), 0)
    return ruleset


def restrict_self(ruleset: int) -> None:
    libc.forbid_new_privileges()
    libc.syscall("landlock_restrict_self", ruleset, 0)


def _empty_ruleset(files: int, net: int, scopes: int) -> int:
    handled = struct.pack("3Q", files, net, scopes)  # an older kernel accepts the fields that it lacks if they are 0
    return libc.syscall("landlock_create_ruleset", handled, len(handled), 0)


def _refusal(files: int, net: int = 0, scopes: int = 0) -> int | None:
    """Return the error number with which the kernel refuses to handle these rights, or None if it handles them."""
    try:
        os.close(_empty_ruleset(files, net, scopes))
    except OSError as error:
        return error.errno
    return None


def _is_denied(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False
