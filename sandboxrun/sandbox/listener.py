"""A seccomp listener: chosen system calls of the sandbox wait here for an answer.

What is read from a caller's memory can be changed by its other threads before the call goes on. So a handler that lets
a call go on can record it and stop mistakes, but is no boundary.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial

from sandboxrun.fs import libc
from sandboxrun.sandbox import seccomp

_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_GO_ON, _WAKE_ON_SAME_CPU, _AS_RESULT = 1, 1, 2
_PR_SET_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER, _SPEC_ALLOW, _WAIT_KILLABLE = 38, 1, 8, 4, 32
_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10
_PAGE = 4096
AT_CWD = -100


class Call:
    """One waiting call. Its methods raise OSError once the caller is gone."""

    def __init__(self, name: str, pid: int, arguments: tuple[int, ...], listener: int, ticket: int) -> None:
        self._listener, self._ticket = listener, ticket
        self.name, self.pid, self.arguments = name, pid, arguments
        self._memory = -1

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)

    def give(self, fd: int, *, close_on_exec: bool) -> None:
        """End the call, with a copy of our descriptor as its result."""
        request = struct.pack("Q4I", self._ticket, _AS_RESULT, fd, 0, os.O_CLOEXEC * close_on_exec)
        fcntl.ioctl(self._listener, _ADD_FD, request)

    def number(self, index: int) -> int:
        """An argument that is a C int."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes where the caller's memory ends."""
        if self._memory < 0:
            self._memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        data = os.pread(self._memory, size, address & (1 << 63) - 1)
        if size and not data:  # how the memory of a process that has ended reads
            raise ProcessLookupError(errno.ESRCH, "the caller is gone")
        return data

    def text(self, address: int) -> str:
        """Cut at the length of the longest path."""
        data = self.read(address, 256)
        return os.fsdecode((data if b"\0" in data else self.read(address, _PAGE)).partition(b"\0")[0])

    def path(self, folder: int, address: int) -> str:
        """A descriptor and a path from there, as one absolute path of the caller's."""
        path, fd = self.text(address), ctypes.c_int(folder).value
        if path.startswith("/"):
            return path
        base = os.readlink(f"/proc/{self.pid}/cwd" if fd == AT_CWD else f"/proc/{self.pid}/fd/{fd}")
        return f"{base}/{path}" if path else base

    def locate(self, path: str, flags: int = 0) -> int:
        """An O_PATH descriptor, with links resolved as the caller's root would have them."""
        root = os.open(f"/proc/{self.pid}/root", os.O_PATH)
        try:
            how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC | flags, 0, _RESOLVE_IN_ROOT)
            return libc.call("syscall", _OPENAT2, root, os.fsencode(path), how, len(how))
        finally:
            os.close(root)


# Returns None to let the call go on, 0 if it has done the call's work itself, or an error number.
# An OSError fails the call too. Work that may block is returned as a function, which gets a thread of its own.
Handler = Callable[[Call], int | Callable[[], int] | None]


def install(calls: Iterable[str]) -> int:
    return install_filter(seccomp.assemble(seccomp.Case(call, seccomp.NOTIFY) for call in calls))


def install_filter(code: bytes) -> int:
    """In the process that is to be watched, with all that it starts. Returns the listener's descriptor."""
    buffer = ctypes.create_string_buffer(code)
    program, flags = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)), _NEW_LISTENER | _SPEC_ALLOW
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with suppress(OSError):  # Linux 5.19: no signal interrupts a call that is being handled
        return libc.call("syscall", seccomp.number("seccomp"), _SET_FILTER, flags | _WAIT_KILLABLE, program)
    return libc.call("syscall", seccomp.number("seccomp"), _SET_FILTER, flags, program)


class Listener:
    """Once this is closed, or we die, every such call fails: no program starts unwatched."""

    def __init__(self, fd: int, calls: Iterable[str], handlers: Mapping[str, Handler] | None = None) -> None:
        """Without `handlers`, the watched process is a launcher that is about to exec."""
        self.handlers = dict(handlers or {})  # a call that has none goes on
        self._fd = fd
        self._names = {seccomp.number(call): call for call in calls}
        self._stop = os.eventfd(0)
        self._poller = select.poll()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        for readable in (fd, self._stop):
            self._poller.register(readable, select.POLLIN)
        with suppress(OSError):  # Linux 6.6
            fcntl.ioctl(fd, _SET_FLAGS, _WAKE_ON_SAME_CPU)
        if handlers is None:
            self._answer_next()  # so that it need not wait for a thread to start
        self._thread.start()

    def _serve(self) -> None:
        while self._answer_next():
            pass

    def _answer_next(self) -> bool:
        if self._poller.poll() != [(self._fd, select.POLLIN)]:
            return False
        notice = bytearray(_NOTICE.size)
        with suppress(OSError):  # the caller was killed or interrupted meanwhile
            fcntl.ioctl(self._fd, _RECEIVE, notice)
            ticket, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
            call = Call(self._names[number], pid, tuple(arguments), self._fd, ticket)
            with closing(call):
                _answer(self._fd, ticket, partial(self.handlers.get(call.name, lambda _: None), call))
        return True

    def stop(self) -> None:
        """Returns once no handler is at work."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        os.close(self._stop)
        os.close(self._fd)


def _answer(listener: int, ticket: int, decide: Callable[[], int | Callable[[], int] | None]) -> None:
    error: int | None = errno.EPERM  # a handler that fails must not let the call through
    is_deferred = False
    try:
        if callable(result := decide()):
            threading.Thread(target=_answer_later, args=(os.dup(listener), ticket, result), daemon=True).start()
            is_deferred = True
        else:
            error = result
    except OSError as failure:
        error = failure.errno or error
    except (ValueError, struct.error):  # arguments that make no sense
        error = errno.EINVAL
    except RuntimeError:  # the system has no thread to spare
        error = errno.EAGAIN
    finally:
        if not is_deferred:
            fcntl.ioctl(listener, _SEND, _ANSWER.pack(ticket, 0, -(error or 0), _GO_ON if error is None else 0))


def _answer_later(listener: int, ticket: int, work: Callable[[], int]) -> None:
    with suppress(OSError):  # the caller is gone
        _answer(listener, ticket, work)
    os.close(listener)
