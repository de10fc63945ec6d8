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
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_X32_CALLS = 0x40000000

# Each call's number on x86_64 and on aarch64.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "add_key": (248, 217),
    "execve": (59, 221),
    "execveat": (322, 281),
    "ioctl": (16, 29),
    "keyctl": (250, 219),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "request_key": (249, 218),
    "seccomp": (317, 277),
}


class Case(Struct, frozen=True):
    call: str
    action: int
    argument: tuple[int, int] | None = None  # only when the argument at this index has these low 32 bits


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


def assemble(cases: Iterable[Case]) -> bytes:
    """The first case that fits decides, and all else is allowed. Calls of another ABI fail: they would pass unseen."""
    refuse = (_RETURN, 0, 0, fail(errno.ENOSYS))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _architecture()[1]), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for case in cases:
        if (call := number(case.call)) is None:
            continue
        body = [(_RETURN, 0, 0, case.action)]
        if case.argument:
            index, value = case.argument
            body = [(_LOAD, 0, 0, 16 + 8 * index), (_IF_EQUAL, 0, 1, value), *body, (_LOAD, 0, 0, 0)]
        program += [(_IF_EQUAL, 0, len(body), call), *body]
    program.append((_RETURN, 0, 0, ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
