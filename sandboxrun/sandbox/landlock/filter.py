"""What seccomp adds to Landlock: calls that are refused outright, and calls that we decide and make ourselves."""

import errno
import os
import socket
from collections.abc import Iterable

from sandboxrun.sandbox.seccomp import ALLOW, BASELINE, NOTIFY, Case, assemble, fail

_FIRST_UNKNOWN = 463  # these start with newer ways to set attributes, and nobody knows what follows
_NEW_NAMESPACES = 0x10000000  # without a user namespace, no other can be made
_FAST_OPEN = 0x20000000  # connects as it sends
_SOCKET_TYPE = 0xF
_ABSENT = """
    io_uring_setup bpf perf_event_open fanotify_init setns clone3 syslog mq_open mq_unlink msgctl msgget msgrcv msgsnd
    semctl semget semop semtimedop shmat shmctl shmget
"""
_ATTRIBUTES = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
# Setting a file's flags, project, version, verity or encryption, which a descriptor for reading is enough for.
_ATTRIBUTE_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
_NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_PATH


def program(heard: Iterable[str]) -> bytes:
    refused = fail(errno.EPERM)
    cases = [
        *(
            Case(call, NOTIFY, (at, *flags))
            for call, at in (("openat", 2), ("open", 1))
            for flags in ((0, _NOT_PLAIN_READING), (os.O_RDWR, os.O_ACCMODE | os.O_PATH))
        ),
        *BASELINE,
        *(Case(call, fail(errno.ENOSYS)) for call in _ABSENT.split()),
        *(Case(call, fail(errno.ENOTSUP)) for call in _ATTRIBUTES),
        *(Case("ioctl", fail(errno.ENOTSUP), (1, request)) for request in _ATTRIBUTE_IOCTLS),
        *(Case(call, refused, (0, _NEW_NAMESPACES, _NEW_NAMESPACES)) for call in ("clone", "unshare")),
        *(
            Case(call, refused, (at, _FAST_OPEN, _FAST_OPEN))
            for call, at in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
        ),
        # One end of a datagram pair can send to any address.
        *(Case("socketpair", ALLOW, (1, kind, _SOCKET_TYPE)) for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)),
        Case("socketpair", refused),
        Case("prlimit64", ALLOW, (0, 0)),
        *(Case(call, NOTIFY) for call in heard if call not in ("open", "openat")),
    ]
    return assemble(cases, _FIRST_UNKNOWN)
