"""Seccomp filters, and the listener at which chosen system calls of a sandbox wait for an answer.

A caller's other threads can change its memory after we have read it. So a handler that lets a call go on can record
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

from sandboxrun.linux import libc
from sandboxrun.linux.libc import AT_FDCWD, is_readable
from sandboxrun.linux.process import HELPER_SECONDS
from sandboxrun.threads import start_thread

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_X32_CALLS = 0x40000000
_RECEIVE, _SEND, _ID_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_GO_ON, _WAKE_ON_SAME_CPU, _AS_RESULT = 1, 1, 2
_SET_FILTER, _NEW_LISTENER, _SPEC_ALLOW, _WAIT_KILLABLE = 1, 8, 4, 32
_RESOLVE_IN_ROOT = 0x10
_PAGE = 4096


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


def assemble(cases: Iterable[Case], first_unknown: int = _X32_CALLS) -> bytes:
    """The first case that fits decides, and all else is allowed. Calls of another ABI fail: they would pass unseen."""
    refuse = (_RETURN, 0, 0, fail(errno.ENOSYS))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, libc.architecture()[1]), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, first_unknown), refuse]
    for case in cases:
        if (call := libc.syscall_number(case.call)) is None:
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


class Call:
    """One waiting call. Its methods raise OSError once the caller is gone."""

    def __init__(self, name: str, pid: int, arguments: tuple[int, ...], listener: int, ticket: int) -> None:
        self._listener, self._ticket = listener, ticket
        self.name, self.pid, self.arguments = name, pid, arguments
        self._memory = -1

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)

    def check_still_waiting(self) -> None:
        """Raise OSError unless the call still waits. Call this after each look at the caller through /proc.

        Otherwise the caller may have died, and what was read may belong to another process that got its pid.
        """
        fcntl.ioctl(self._listener, _ID_VALID, struct.pack("Q", self._ticket))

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
        self.check_still_waiting()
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
        base = os.readlink(f"/proc/{self.pid}/cwd" if fd == AT_FDCWD else f"/proc/{self.pid}/fd/{fd}")
        self.check_still_waiting()
        return f"{base}/{path}" if path else base

    def locate(self, path: str, flags: int = 0) -> int:
        """An O_PATH descriptor, with links resolved as the caller's root would have them."""
        root = os.open(f"/proc/{self.pid}/root", os.O_PATH)
        try:
            self.check_still_waiting()
            how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC | flags, 0, _RESOLVE_IN_ROOT)
            return libc.syscall("openat2", root, os.fsencode(path), how, len(how))
        finally:
            os.close(root)


# Returns None to let the call go on, 0 if it has done the call's work itself, or an error number.
# An OSError fails the call too. Work that may block is returned as a function, which gets a thread of its own.
Handler = Callable[[Call], int | Callable[[], int] | None]


def install(calls: Iterable[str]) -> int:
    return install_filter(assemble(Case(call, NOTIFY) for call in calls))


def install_filter(code: bytes) -> int:
    """In the process that is to be watched, with all that it starts. Returns the listener's descriptor."""
    buffer = ctypes.create_string_buffer(code)
    program, flags = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer)), _NEW_LISTENER | _SPEC_ALLOW
    libc.forbid_new_privileges()
    with suppress(OSError):  # Linux 5.19: no signal interrupts a call that is being handled
        return libc.syscall("seccomp", _SET_FILTER, flags | _WAIT_KILLABLE, program)
    return libc.syscall("seccomp", _SET_FILTER, flags, program)


class Listener:
    """Once this is closed, or we die, every such call fails: no program starts unwatched."""

    def __init__(self, fd: int, calls: Iterable[str], handlers: Mapping[str, Handler] | None = None) -> None:
        """Without `handlers`, the watched process is a launcher that is about to exec."""
        self.handlers = dict(handlers or {})  # a call that has none goes on
        self._fd = fd
        self._names = {libc.syscall_number(call): call for call in calls}
        self._stop = os.eventfd(0)
        self._poller = select.poll()
        for readable in (fd, self._stop):
            self._poller.register(readable, select.POLLIN)
        with suppress(OSError):  # Linux 6.6
            fcntl.ioctl(fd, _SET_FLAGS, _WAKE_ON_SAME_CPU)
        if handlers is None and is_readable(fd, HELPER_SECONDS):
            self._answer_next()  # so that it need not wait for a thread to start
        self._thread = start_thread("seccomp listener", self._serve)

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
            start_thread("blocking call", partial(_answer_later, os.dup(listener), ticket, result))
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
