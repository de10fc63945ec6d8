"""The seccomp filter that closes what Landlock leaves open."""

import errno
import fcntl
import os
import socket
from collections.abc import Container, Iterable, Iterator

from sandboxrun.linux.seccomp import ALLOW, BASELINE, NOTIFY, SECCOMP_FILTER_FLAG_NEW_LISTENER, Case, assemble, fail
from sandboxrun.sandbox.landlock.sockets import SOCK_TYPE_MASK

F_SETOWN_EX, FIOSETOWN, SIOCSPGRP = 15, 0x8901, 0x8902
_FIRST_UNKNOWN = 463  # setxattrat; newer calls may be further ways around Landlock
_DISABLED_CALLS = """
    bpf perf_event_open fanotify_init setns syslog mq_open mq_unlink msgctl msgget msgrcv msgsnd
    semctl semget semop semtimedop shmat shmctl shmget
"""
_XATTR_CALLS = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
# These ioctls change a file's attributes, and need only a descriptor that is open for reading.
_ATTRIBUTE_IOCTLS = {
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820,
    "FS_IOC_SETVERSION": 0x40087602,
    "EXT4_IOC_SETVERSION": 0x40086604,
    "FS_IOC_ENABLE_VERITY": 0x40806685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C6613,
}
_NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_PATH

_FLAGS_AT = {"openat": 2, "open": 1}
# The ioctls that programs need of terminals, sockets and files, each as a value and a mask.
_COMMON_IOCTLS = {
    "terminals, FIONBIO and FIONREAD": (0x5400, 0xFF80),
    "sockets": (0x8900, 0xFF00),
    "FS_IOC_GETFLAGS": (0x80086601, 0xFFFFFFFF),
    "FS_IOC_FIEMAP": (0xC020660B, 0xFFFFFFFF),
    "FS_IOC_FSGETXATTR": (0x801C581F, 0xFFFFFFFF),
    "FICLONE": (0x40049409, 0xFFFFFFFF),
    "FICLONERANGE": (0x4020940D, 0xFFFFFFFF),
}


def seccomp_filter(intercepted: Iterable[str], enforced: Container[str]) -> bytes:
    """Compile the filter. `enforced` names the protections that this kernel's Landlock gives by itself."""
    cases = [*BASELINE, *_denied(), *_stand_ins(enforced)]
    for call, at in _FLAGS_AT.items():
        cases.append(Case(call, NOTIFY, (at, 0, _NOT_PLAIN_READING)))
        cases.append(Case(call, NOTIFY, (at, os.O_RDWR, os.O_ACCMODE | os.O_PATH)))
    cases.append(Case("prlimit64", ALLOW, (0, 0)))
    cases += (Case(call, NOTIFY) for call in intercepted if call not in (*_FLAGS_AT, "fcntl"))
    return assemble(cases, _FIRST_UNKNOWN)


def _denied() -> Iterator[Case]:
    yield from (Case(call, fail(errno.ENOSYS)) for call in _DISABLED_CALLS.split())
    yield from (Case(call, fail(errno.ENOTSUP)) for call in _XATTR_CALLS)
    yield from (Case("ioctl", fail(errno.ENOTSUP), (1, request)) for request in _ATTRIBUTE_IOCTLS.values())
    # If sandboxrun is killed, a listener of the command's own could let our intercepted calls through.
    yield Case("seccomp", fail(errno.EBUSY), (1, SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_NEW_LISTENER))
    for call, at in _FLAGS_AT.items():  # Landlock asks for no right to open a file for neither reading nor writing
        yield Case(call, fail(errno.EACCES), (at, os.O_RDWR | os.O_WRONLY, os.O_ACCMODE | os.O_PATH))
    for call, at in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # with MSG_FASTOPEN, a send also connects
        yield Case(call, fail(errno.EPERM), (at, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN))
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        yield Case("socketpair", ALLOW, (1, kind, SOCK_TYPE_MASK))
    yield Case("socketpair", fail(errno.EPERM))  # one end of a datagram pair can send to any address


def _stand_ins(enforced: Container[str]) -> Iterator[Case]:
    """Yield what replaces the protections that Landlock gained after Linux 6.1."""
    if "truncation" not in enforced or "device ioctls" not in enforced:
        yield Case("openat2", fail(errno.ENOSYS))  # a filter cannot read its flags, and programs fall back to openat
    if "truncation" not in enforced:
        for call, at in _FLAGS_AT.items():  # with O_RDONLY, this takes only the right to read
            yield Case(call, fail(errno.EACCES), (at, os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE | os.O_PATH))
    if "signals" not in enforced:
        yield Case("fcntl", NOTIFY, (1, fcntl.F_SETOWN))
        # These three name the process in memory, which the caller could change after we have read it.
        yield Case("fcntl", fail(errno.EPERM), (1, F_SETOWN_EX))
        yield from (Case("ioctl", fail(errno.EPERM), (1, request)) for request in (FIOSETOWN, SIOCSPGRP))
    if "device ioctls" not in enforced:
        yield from (Case("ioctl", ALLOW, (1, *request)) for request in _COMMON_IOCTLS.values())
        yield Case("ioctl", fail(errno.ENOTTY))
