"""Seccomp filters: what every back end denies, and how a filter is compiled and installed."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from sandboxrun.linux import libc

ALLOW, NOTIFY = 0x7FFF0000, 0x7FC00000  # SECCOMP_RET_ALLOW and SECCOMP_RET_USER_NOTIF
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_FILTER_FLAG_NEW_LISTENER = 4, 8
SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
# These opcodes are complete: BPF_LD includes BPF_W | BPF_ABS, BPF_AND includes BPF_ALU, and the jumps BPF_JMP.
BPF_LD, BPF_AND, BPF_JEQ, BPF_JGE, BPF_RET = 0x20, 0x54, 0x15, 0x35, 0x06
X32_SYSCALL_BIT = 0x40000000
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
_NR, _ARCH, _ARGS = 0, 4, 16  # offsets in struct seccomp_data


class Case(Struct, frozen=True):
    call: str
    action: int
    # An optional (index, value) or (index, value, mask) that the low 32 bits of one argument must match.
    argument: tuple[int, int] | tuple[int, int, int] | None = None


def fail(code: int) -> int:
    return SECCOMP_RET_ERRNO | code


# Every back end denies these calls.
BASELINE = (
    # Namespaces protect neither the user's kernel keyring nor their terminal from injected input.
    *(Case(call, fail(errno.ENOSYS)) for call in ("add_key", "keyctl", "request_key")),
    *(Case("ioctl", fail(errno.EPERM), (1, request)) for request in (TIOCSTI, TIOCLINUX)),
    # Without a user namespace, no other namespace can be made. bubblewrap has --disable-userns only from 0.8.
    *(Case(call, fail(errno.EPERM), (0, os.CLONE_NEWUSER, os.CLONE_NEWUSER)) for call in ("unshare", "clone")),
    Case("clone3", fail(errno.ENOSYS)),  # a filter cannot read its flags, and libc falls back to clone
    Case("io_uring_setup", fail(errno.ENOSYS)),  # its operations, such as opening a socket, bypass the filter
    # This succeeds without effect. We could not read the calls of a process that is not dumpable, such as ssh-agent.
    Case("prctl", fail(0), (0, libc.PR_SET_DUMPABLE)),
)


def assemble(cases: Iterable[Case], first_unknown: int = X32_SYSCALL_BIT) -> bytes:
    """Compile a filter in which the first matching case decides, and a call that matches no case is allowed.

    Calls of another ABI fail, because they would bypass the cases. So do those numbered `first_unknown` or higher.
    """
    refuse = (BPF_RET, 0, 0, fail(errno.ENOSYS))
    program = [(BPF_LD, 0, 0, _ARCH), (BPF_JEQ, 1, 0, libc.architecture()[1]), refuse]
    program += [(BPF_LD, 0, 0, _NR), (BPF_JGE, 0, 1, first_unknown), refuse]
    for case in cases:
        if (call := libc.syscall_number(case.call)) is None:
            continue
        body = [(BPF_RET, 0, 0, case.action)]
        if case.argument:
            index, value, *mask = case.argument
            body = [
                (BPF_LD, 0, 0, _ARGS + 8 * index),
                *((BPF_AND, 0, 0, bits) for bits in mask),
                (BPF_JEQ, 0, 1, value),
                *body,
                (BPF_LD, 0, 0, _NR),
            ]
        program += [(BPF_JEQ, 0, len(body), call), *body]
    program.append((BPF_RET, 0, 0, ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def install(code: bytes) -> int:
    """Install a filter on this process and its future descendants, and return the listener's descriptor."""
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW
    libc.forbid_new_privileges()
    with suppress(OSError):  # from Linux 5.19, this flag keeps signals from interrupting a call that we handle
        return libc.syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, program)
    return libc.syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags, program)
