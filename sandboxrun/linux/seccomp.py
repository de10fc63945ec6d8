"""Seccomp filters, and the listener that answers the system calls which a filter intercepts.

A caller's other threads can change its memory after we have read it. So a handler that lets a call continue can record
it and stop mistakes, but is no security boundary.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial

from msgspec import Struct

from sandboxrun import log
from sandboxrun.linux import libc
from sandboxrun.linux.libc import AT_FDCWD, is_readable
from sandboxrun.linux.mounts import CLONE_NEWUSER
from sandboxrun.linux.process import HELPER_SECONDS
from sandboxrun.threads import start_thread

ALLOW, NOTIFY = 0x7FFF0000, 0x7FC00000  # SECCOMP_RET_ALLOW and SECCOMP_RET_USER_NOTIF
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_SPEC_ALLOW, SECCOMP_FILTER_FLAG_NEW_LISTENER = 4, 8
SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
SECCOMP_IOCTL_NOTIF_ID_VALID, SECCOMP_IOCTL_NOTIF_ADDFD = 0x40082102, 0x40182103
SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
SECCOMP_USER_NOTIF_FLAG_CONTINUE = SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
SECCOMP_ADDFD_FLAG_SEND = 2
# These opcodes are complete: BPF_LD includes BPF_W | BPF_ABS, BPF_AND includes BPF_ALU, and the jumps BPF_JMP.
BPF_LD, BPF_AND, BPF_JEQ, BPF_JGE, BPF_RET = 0x20, 0x54, 0x15, 0x35, 0x06
X32_SYSCALL_BIT, RESOLVE_IN_ROOT, PATH_MAX = 0x40000000, 0x10, 4096
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
_NR, _ARCH, _ARGS = 0, 4, 16  # offsets in struct seccomp_data
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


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
    *(Case(call, fail(errno.EPERM), (0, CLONE_NEWUSER, CLONE_NEWUSER)) for call in ("unshare", "clone")),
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


class Call(Struct):
    """An intercepted system call that waits for our answer. Its methods raise OSError once the caller is gone."""

    name: str
    pid: int
    arguments: tuple[int, ...]
    _listener: int
    _id: int
    _memory: int = -1  # /proc/PID/mem, which is opened at the first read
    is_unreadable: bool = False  # whether the kernel has denied us the caller's memory

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)

    def check_still_waiting(self) -> None:
        """Raise OSError unless the call still waits. Call this after each look at the caller through /proc.

        Otherwise the caller may have died, and what was read may belong to another process that got its pid.
        """
        fcntl.ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ID_VALID, struct.pack("Q", self._id))

    def return_fd(self, fd: int, *, close_on_exec: bool) -> None:
        """Complete the call, with a copy of our descriptor as its result."""
        request = struct.pack("Q4I", self._id, SECCOMP_ADDFD_FLAG_SEND, fd, 0, os.O_CLOEXEC * close_on_exec)
        fcntl.ioctl(self._listener, SECCOMP_IOCTL_NOTIF_ADDFD, request)

    def number(self, index: int) -> int:
        """Return an argument as a C int."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        """Read the caller's memory. The result is shorter than `size` if the mapping ends first."""
        if self._memory < 0:
            try:
                self._memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
            except PermissionError:
                self.check_still_waiting()  # the memory of a process that has ended is denied too
                self.is_unreadable = True
                raise
        data = os.pread(self._memory, size, address & (1 << 63) - 1)
        if size and not data:  # the memory of a dead process reads as empty
            raise ProcessLookupError(errno.ESRCH, "the caller is gone")
        self.check_still_waiting()
        return data

    def text(self, address: int) -> str:
        """Read a C string from the caller's memory, up to PATH_MAX bytes."""
        data = self.read(address, 256)
        if b"\0" not in data:
            data = self.read(address, PATH_MAX)
        return os.fsdecode(data.partition(b"\0")[0])

    def path(self, folder: int, address: int) -> str:
        """Return the absolute path that a folder descriptor and a path argument name, as the caller sees it."""
        path, fd = self.text(address), ctypes.c_int(folder).value
        if path.startswith("/"):
            return path
        base = os.readlink(f"/proc/{self.pid}/cwd" if fd == AT_FDCWD else f"/proc/{self.pid}/fd/{fd}")
        self.check_still_waiting()
        return f"{base}/{path}" if path else base

    def open_path(self, path: str, flags: int = 0) -> int:
        """Open a path with O_PATH, resolving its links within the caller's root."""
        root = os.open(f"/proc/{self.pid}/root", os.O_PATH)
        try:
            self.check_still_waiting()
            how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC | flags, 0, RESOLVE_IN_ROOT)
            return libc.syscall("openat2", root, os.fsencode(path), how, len(how))
        finally:
            os.close(root)


# A handler returns None to let the call continue, 0 if it has done the call's work itself, or an error number.
# An OSError fails the call too. Work that may block is returned as a function, which gets a thread of its own.
Handler = Callable[[Call], int | Callable[[], int] | None]


def install(code: bytes) -> int:
    """Install a filter on this process and its future descendants, and return the listener's descriptor."""
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW
    libc.forbid_new_privileges()
    with suppress(OSError):  # from Linux 5.19, this flag keeps signals from interrupting a call that we handle
        return libc.syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, program)
    return libc.syscall("seccomp", SECCOMP_SET_MODE_FILTER, flags, program)


class Listener:
    """A thread that answers intercepted calls. Once it is closed, or we die, they fail, so none goes unseen."""

    def __init__(self, fd: int, calls: Iterable[str], handlers: Mapping[str, Handler] | None = None) -> None:
        """Start to answer. Without `handlers`, the filtered process must be a launcher that is about to exec."""
        self.handlers = dict(handlers or {})  # a call without a handler continues
        self.has_met_unreadable = False
        self._fd = fd
        self._names = {libc.syscall_number(call): call for call in calls}
        self._stop = os.eventfd(0)
        self._poller = select.poll()
        for readable in (fd, self._stop):
            self._poller.register(readable, select.POLLIN)
        with log.best_effort("ask for fast seccomp wake-ups, which need Linux 6.6"):
            fcntl.ioctl(fd, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
        if handlers is None and "execve" in self._names.values() and is_readable(fd, HELPER_SECONDS):
            self._answer_next()  # the launcher then need not wait for our thread to start
        self._thread = start_thread("seccomp listener", self._serve)

    def _serve(self) -> None:
        while self._answer_next():
            pass

    def _answer_next(self) -> bool:
        if self._poller.poll() != [(self._fd, select.POLLIN)]:
            return False
        buffer = bytearray(_NOTIFICATION.size)
        with suppress(OSError):  # the caller was killed or interrupted meanwhile
            fcntl.ioctl(self._fd, SECCOMP_IOCTL_NOTIF_RECV, buffer)
            call_id, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
            call = Call(self._names[number], pid, tuple(arguments), self._fd, call_id)
            with closing(call):
                _answer(self._fd, call_id, partial(self.handlers.get(call.name, lambda _: None), call))
            self.has_met_unreadable |= call.is_unreadable
        return True

    def stop(self) -> None:
        """Stop answering, and wait until no handler is running."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        os.close(self._stop)
        os.close(self._fd)


def _answer(listener: int, call_id: int, decide: Callable[[], int | Callable[[], int] | None]) -> None:
    error: int | None = errno.EPERM  # a handler that fails must not let the call through
    is_deferred = False
    try:
        if callable(result := decide()):
            start_thread("blocking call", partial(_answer_later, os.dup(listener), call_id, result))
            is_deferred = True
        else:
            error = result
    except OSError as failure:
        error = failure.errno or error
    except (ValueError, struct.error):  # the arguments are malformed
        error = errno.EINVAL
    except RuntimeError:  # the system has no thread to spare
        error = errno.EAGAIN
    finally:
        if not is_deferred:
            flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE if error is None else 0
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, _RESPONSE.pack(call_id, 0, -(error or 0), flags))


def _answer_later(listener: int, call_id: int, work: Callable[[], int]) -> None:
    with suppress(OSError):  # the caller is gone
        _answer(listener, call_id, work)
    os.close(listener)
