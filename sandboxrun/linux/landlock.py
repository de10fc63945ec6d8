"""Landlock's three system calls."""

import os
import stat
import struct
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun.errors import NoIsolation
from sandboxrun.linux import libc

_EXECUTE, _WRITE_FILE, _READ_FILE, LIST = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _DEVICE_IOCTL = 1 << 6 | 1 << 11, 1 << 14, 1 << 15
_EVERYTHING = (1 << 16) - 1
_TCP_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 3

READ = _EXECUTE | _READ_FILE | LIST
WRITE = _EVERYTHING & ~_MAKE_DEVICES
OUTPUT = _WRITE_FILE | _TRUNCATE | _DEVICE_IOCTL
DEVICE = OUTPUT | _READ_FILE

# The version of Landlock that first gives each protection.
_NEEDS = {1: "files", 3: "files from truncation", 4: "TCP", 6: "other processes from signals"}


def version() -> int:
    with suppress(OSError):
        return libc.syscall("landlock_create_ruleset", None, 0, 1)
    return 0


def diagnose() -> NoIsolation | None:
    have = version()
    if lacking := [what for needed, what in _NEEDS.items() if have < needed]:
        problem = f"this kernel's Landlock cannot protect {', '.join(lacking)}" if have else "Landlock is not available"
        return NoIsolation(problem, "use Linux 6.12 or later with Landlock enabled, or make bubblewrap work")
    if not os.path.exists("/proc/thread-self/children"):
        problem = "this kernel does not list a process's children, so daemons could outlive a run"
        return NoIsolation(problem, "use a kernel with CONFIG_PROC_CHILDREN, or make bubblewrap work")
    return None


def create(access: Mapping[str, int]) -> int:
    """Rights by path. No TCP port is among them: we bind and connect for the command, or nobody does."""
    handled = struct.pack("3Q", _EVERYTHING, _TCP_BIND_AND_CONNECT, _ABSTRACT_SOCKETS_AND_SIGNALS)
    ruleset = libc.syscall("landlock_create_ruleset", handled, len(handled), 0)
    for path, rights in access.items():
        with suppress(OSError):  # gone, or a pipe, which needs no rule
            fd = os.open(path, os.O_PATH)
            try:
                granted = rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & (DEVICE | _EXECUTE)
                libc.syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", granted, fd), 0)
            finally:
                os.close(fd)
    return ruleset


def enter(ruleset: int) -> None:
    libc.syscall("landlock_restrict_self", ruleset, 0)
