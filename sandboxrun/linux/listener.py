"""The listener, which answers the system calls that a seccomp filter intercepts.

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
from contextlib import suppress
from functools import partial

from msgspec import Struct

from sandboxrun import log
from sandboxrun.linux import libc
from sandboxrun.linux.libc import AT_FDCWD, is_readable
from sandboxrun.linux.process import HELPER_SECONDS
from sandboxrun.threads import start_thread

SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
SECCOMP_IOCTL_NOTIF_ID_VALID, SECCOMP_IOCTL_NOTIF_ADDFD = 0x40082102, 0x40182103
SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
SECCOMP_USER_NOTIF_FLAG_CONTINUE = SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
SECCOMP_ADDFD_FLAG_SEND = 2
RESOLVE_IN_ROOT, PATH_MAX = 0x10, 4096
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")


class Call(Struct):
    """An intercepted system call that waits for our answer. Its methods raise OSError once the caller is gone."""

    name: str
    pid: int
    arguments: tuple[int, ...]
    _listener: int
    _id: int
    is_unreadable: bool = False  # whether the kernel has denied us the caller's memory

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
        try:
            data = libc.read_memory(self.pid, address, size)
        except PermissionError:
            self.check_still_waiting()  # another user's process may have got the pid
            self.is_unreadable = True
            raise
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
type Answer = int | Callable[[], int] | None
type Handler = Callable[[Call], Answer]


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
        if handlers is None and "execve" in self._names.values() and is_readable(fd, HELPER_SECONDS):
            self._answer_next()  # the launcher then need not wait for our thread to start
        self._thread = start_thread("seccomp listener", self._serve)

    def _serve(self) -> None:
        with log.best_effort("ask for fast seccomp wake-ups, which need Linux 6.6"):
            fcntl.ioctl(self._fd, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
        while self._answer_next():
            pass

    def _answer_next(self) -> bool:
        if self._poller.poll() != [(self._fd, select.POLLIN)]:
            return False
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self._fd, SECCOMP_IOCTL_NOTIF_RECV, buffer)
            fields = _NOTIFICATION.unpack(buffer)
            call_id, pid, name = fields[0], fields[1], self._names[fields[3]]
            if name not in self.handlers:
                _respond(self._fd, call_id, None)
                return True
            call = Call(name, pid, fields[6:], self._fd, call_id)
            _answer(self._fd, call_id, partial(self.handlers[name], call))
            self.has_met_unreadable |= call.is_unreadable
        except OSError as error:
            log.debug(f"the caller of an intercepted call was killed or interrupted: {error}")
        return True

    def stop(self) -> None:
        """Stop answering, and wait until no handler is running."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        os.close(self._stop)
        os.close(self._fd)


def _answer(listener: int, call_id: int, decide: Callable[[], Answer]) -> None:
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
    except ValueError, struct.error:  # the arguments are malformed
        error = errno.EINVAL
    except RuntimeError:  # the system has no thread to spare
        error = errno.EAGAIN
    finally:
        if not is_deferred:
            _respond(listener, call_id, error)


def _respond(listener: int, call_id: int, error: int | None) -> None:
    flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE if error is None else 0
    fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, _RESPONSE.pack(call_id, 0, -(error or 0), flags))


def _answer_later(listener: int, call_id: int, work: Callable[[], int]) -> None:
    with suppress(OSError):  # the caller is gone
        _answer(listener, call_id, work)
    os.close(listener)
