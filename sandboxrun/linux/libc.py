"""Calls into the C library, system calls that the os module lacks, and helpers for file descriptors."""

import ctypes
import os
import select
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO

from sandboxrun.errors import HostError

_libc = ctypes.CDLL(None, use_errno=True)
# The column of each architecture in the table below, and its AUDIT_ARCH value.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Each call's number on x86_64 and on aarch64. A test compares them with libseccomp's.
SYSCALL_NUMBERS: dict[str, tuple[int, int | None]] = {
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
    "linkat": (265, 37), "unlink": (87, None), "unlinkat": (263, 35), "openat2": (437, 437),
    "mount_setattr": (442, 442), "landlock_create_ruleset": (444, 444), "landlock_add_rule": (445, 445),
    "landlock_restrict_self": (446, 446), "fsconfig": (431, 431),
    "fspick": (433, 433), "memfd_create": (319, 279), "pidfd_open": (434, 434), "pidfd_send_signal": (424, 424),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138), "fcntl": (72, 25),
    "rt_tgsigqueueinfo": (297, 240), "truncate": (76, 45), "prctl": (157, 167), "rmdir": (84, None),
}  # fmt: skip
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
MFD_CLOEXEC = 1
_IOVEC = struct.Struct("2Q")
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 4, 24, 36, 38


def call(name: str, *arguments: object) -> int:
    """Call a C library function, and raise OSError where it returns -1."""
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


@cache
def architecture() -> tuple[int, int]:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise HostError(f"{machine} machines are not supported", "use x86_64 or aarch64")
    return _ARCHITECTURES[machine]


def syscall_number(name: str) -> int | None:
    """Return the number of a system call, or None if this architecture lacks the call."""
    return SYSCALL_NUMBERS[name][architecture()[0]]


def syscall(name: str, *arguments: object) -> int:
    return call("syscall", syscall_number(name), *arguments)


# Some builds of Python, such as conda-forge's, lack these three functions.
def memfd_create(name: str) -> int:
    return syscall("memfd_create", name.encode(), MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int, info: bytes | None = None) -> None:
    syscall("pidfd_send_signal", pidfd, int(number), info, 0)


def read_memory(pid: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    ours, theirs = _IOVEC.pack(ctypes.addressof(buffer), size), _IOVEC.pack(address, size)
    length = call("process_vm_readv", pid, ours, 1, theirs, 1, 0)
    return buffer.raw[:length]


def forbid_new_privileges() -> None:
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def is_readable(fd: int, seconds: float | None = 0) -> bool:
    """Tell whether the descriptor becomes readable within `seconds`. With None, wait for ever."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(None if seconds is None else seconds * 1000))


def memory_file(content: bytes = b"") -> BinaryIO:
    """Open a file that exists only in memory, positioned at its start."""
    fd = memfd_create("sandboxrun")
    write_all(fd, content)
    os.lseek(fd, 0, os.SEEK_SET)
    return open(fd, "rb", buffering=0)


def open_descriptors() -> list[int]:
    """List the descriptors of this process. The list includes the one used to read it, which is closed by now."""
    return [int(name) for name in os.listdir("/proc/self/fd")]
