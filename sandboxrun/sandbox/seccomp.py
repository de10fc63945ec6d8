"""Seccomp filters, assembled from a table of system calls."""

import errno
import os
import struct
from collections.abc import Iterable

from msgspec import Struct

from sandboxrun.errors import HostError

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_X32_CALLS = 0x40000000

# Each call's number on x86_64 and on aarch64.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "add_key": (248, 217), "bind": (49, 200), "bpf": (321, 280), "chmod": (90, None), "chown": (92, None),
    "clone": (56, 220), "clone3": (435, 435), "connect": (42, 203), "execve": (59, 221), "execveat": (322, 281),
    "fanotify_init": (300, 262), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452), "fchown": (93, 55),
    "fchownat": (260, 54), "fremovexattr": (199, 16), "fsetxattr": (190, 7), "futimesat": (261, None),
    "io_uring_setup": (425, 425), "ioctl": (16, 29), "ioprio_set": (251, 30), "keyctl": (250, 219),
    "lchown": (94, None), "listen": (50, 201), "lremovexattr": (198, 15), "lsetxattr": (189, 6), "mq_open": (240, 180),
    "mq_unlink": (241, 181), "msgctl": (71, 187), "msgget": (68, 186), "msgrcv": (70, 188), "msgsnd": (69, 189),
    "open": (2, None), "openat": (257, 56), "perf_event_open": (298, 241), "prlimit64": (302, 261),
    "removexattr": (197, 14), "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "request_key": (249, 218), "sched_setaffinity": (203, 122), "sched_setattr": (314, 274),
    "sched_setparam": (142, 118), "sched_setscheduler": (144, 119), "seccomp": (317, 277), "semctl": (66, 191),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "sendmmsg": (307, 269), "sendmsg": (46, 211),
    "sendto": (44, 206), "setns": (308, 268), "setpriority": (141, 140), "setxattr": (188, 5), "shmat": (30, 196),
    "shmctl": (31, 195), "shmget": (29, 194), "socket": (41, 198), "socketpair": (53, 199), "syslog": (103, 116),
    "unshare": (272, 97), "utime": (132, None), "utimensat": (280, 88), "utimes": (235, None), "link": (86, None),
    "linkat": (265, 37), "unlink": (87, None), "unlinkat": (263, 35),
}  # fmt: skip


class Case(Struct, frozen=True):
    call: str
    action: int
    # Only when the argument at this index has this value: in its low 32 bits, or under a mask that comes third.
    argument: tuple[int, int] | tuple[int, int, int] | None = None


def fail(code: int) -> int:
    return _FAIL | code


# Namespaces cover neither the user's kernel keyring nor typing into their terminal (TIOCSTI, TIOCLINUX).
BASELINE = (
    *(Case(call, fail(errno.ENOSYS)) for call in ("add_key", "keyctl", "request_key")),
    *(Case("ioctl", fail(errno.EPERM), (1, request)) for request in (0x5412, 0x541C)),
)


def _architecture() -> tuple[int, int]:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise HostError(f"{machine} machines are not supported", "use x86_64 or aarch64")
    return _ARCHITECTURES[machine]


def number(call: str) -> int | None:
    return _NUMBERS[call][_architecture()[0]]


def assemble(cases: Iterable[Case], first_unknown: int = _X32_CALLS) -> bytes:
    """The first case that fits decides, and all else is allowed. Calls of another ABI fail: they would pass unseen."""
    refuse = (_RETURN, 0, 0, fail(errno.ENOSYS))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _architecture()[1]), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, first_unknown), refuse]
    for case in cases:
        if (call := number(case.call)) is None:
            continue
        body = [(_RETURN, 0, 0, case.action)]
        if case.argument:
            index, value, *mask = case.argument
            body = [
                (_LOAD, 0, 0, 16 + 8 * index),
                *((_AND, 0, 0, bits) for bits in mask),
                (_IF_EQUAL, 0, 1, value),
                *body,
                (_LOAD, 0, 0, 0),
            ]
        program += [(_IF_EQUAL, 0, len(body), call), *body]
    program.append((_RETURN, 0, 0, ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
