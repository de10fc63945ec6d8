"""Landlock's access rights and rulesets, and whether this kernel's Landlock is recent enough."""

import os
import stat
import struct
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun import log
from sandboxrun.errors import NoIsolation
from sandboxrun.linux import libc

# These are the kernel's LANDLOCK_ACCESS_FS_* rights, without that prefix.
_EXECUTE, _WRITE_FILE, _READ_FILE, READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
_ALL_FS_RIGHTS = (1 << 16) - 1
_ALL_NET_RIGHTS = 3  # LANDLOCK_ACCESS_NET_BIND_TCP | LANDLOCK_ACCESS_NET_CONNECT_TCP
_ALL_SCOPES = 3  # LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | LANDLOCK_SCOPE_SIGNAL
LANDLOCK_CREATE_RULESET_VERSION = LANDLOCK_RULE_PATH_BENEATH = 1

READ = _EXECUTE | _READ_FILE | READ_DIR
WRITE = _ALL_FS_RIGHTS & ~(_MAKE_CHAR | _MAKE_BLOCK)
OUTPUT = _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
DEVICE = OUTPUT | _READ_FILE

# The version of Landlock that first gives each protection.
_NEEDS = {1: "files", 3: "files from truncation", 4: "TCP", 6: "other processes from signals"}


def diagnose() -> NoIsolation | None:
    have = 0
    with log.best_effort("read the version of Landlock"):
        have = libc.syscall("landlock_create_ruleset", None, 0, LANDLOCK_CREATE_RULESET_VERSION)
    if lacking := [what for needed, what in _NEEDS.items() if have < needed]:
        problem = f"this kernel's Landlock cannot protect {', '.join(lacking)}" if have else "Landlock is not available"
        return NoIsolation(problem, "use Linux 6.12 or later with Landlock enabled, or make bubblewrap work")
    if not os.path.exists("/proc/thread-self/children"):
        problem = "this kernel does not list a process's children, so daemons could outlive a run"
        return NoIsolation(problem, "use a kernel with CONFIG_PROC_CHILDREN, or make bubblewrap work")
    return None


def create_ruleset(access: Mapping[str, int]) -> int:
    """Return a ruleset that grants these rights by path. It allows no TCP port: we bind and connect for the command."""
    handled = struct.pack("3Q", _ALL_FS_RIGHTS, _ALL_NET_RIGHTS, _ALL_SCOPES)
    ruleset = libc.syscall("landlock_create_ruleset", handled, len(handled), 0)
    for path, rights in access.items():
        with suppress(OSError), libc.closing_fd(os.open(path, os.O_PATH)) as fd:  # a missing path or pipe needs no rule
            granted = rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & (DEVICE | _EXECUTE)
            libc.syscall("landlock_add_rule", ruleset, LANDLOCK_RULE_PATH_BENEATH, struct.pack("=Qi", granted, fd), 0)
    return ruleset
