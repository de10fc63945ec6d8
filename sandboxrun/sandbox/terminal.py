"""A terminal of the command's own, relayed to the user's. The command never holds the user's terminal."""

import fcntl
import os
import re
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from sandboxrun.caller import Caller
from sandboxrun.linux.libc import write_all
from sandboxrun.threads import start_thread

T = TypeVar("T")
_TICK_SECONDS = 0.05  # how soon a new size, or a return to the foreground, is noticed
_QUIET_SECONDS = 0.15
_TIOCGSID = 0x5429
_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6
_MODE = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])|\x1b\[([<>])\d*u")
_QUESTION = re.compile(rb"\x05|\x1b[\]PZ_]|(?:\x1b\[|\xc2\x9b)[ -?]*[cnpqtuwxy|]")
_SCREENS = {b"47", b"1047", b"1049"}
# Private modes that a shell does not expect, each with the letter that ends it: cursor, wrap, mouse, focus, paste.
_RESETS = dict.fromkeys((*_SCREENS, *b"1 9 1000 1002 1003 1004 1005 1006 1015 2004 2026".split()), b"l")


class Terminal:
    def __init__(self, streams: tuple[int, int, int]) -> None:
        """At least one of the streams is a terminal."""
        ttys = [fd for fd in streams if os.isatty(fd)]
        self._input, self._output = ttys[0], next(filter(os.isatty, streams[1:]), ttys[0])
        self._wants_raw = os.isatty(streams[0]) and os.isatty(streams[1])
        self.master, self._slave = os.openpty()
        self.streams = (self._own(streams[0]), self._own(streams[1]), self._own(streams[2]))
        self._saved: list[Any] | None = None
        self._modes, self._size, self._typed = ScreenState(), b"", b""
        self._is_input_open = True
        self._lock = threading.Lock()
        self._stop = os.eventfd(0)
        self._thread: threading.Thread | None = None
        self._copy_settings()
        os.set_blocking(self.master, False)

    def _own(self, fd: int) -> int:
        return self._slave if os.isatty(fd) else fd

    def _copy_settings(self) -> None:
        settings = termios.tcgetattr(self._input if self._is_foreground() and self._wants_raw else self._slave)
        if not self._wants_raw:  # the user's terminal stays as it is, and does these itself
            settings[_LFLAG] &= ~termios.ECHO
            settings[_OFLAG] &= ~termios.OPOST
        termios.tcsetattr(self._slave, termios.TCSANOW, settings)
        self._copy_size()

    def _copy_size(self) -> None:
        if (size := fcntl.ioctl(self._output, termios.TIOCGWINSZ, bytes(8))) != self._size:
            self._size = size
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def start(self) -> None:
        self._thread = start_thread("terminal", self._relay)

    def between_output(self, say: Callable[[T], object], message: T) -> None:
        """Let `say` write lines to the user's terminal; but not over a program that draws the whole screen."""
        with self._lock, suppress(termios.error):
            if self._modes.is_full_screen or not termios.tcgetattr(self.master)[_LFLAG] & termios.ICANON:
                return
            if self._saved is None:
                say(message)
                return
            raw = termios.tcgetattr(self._input)
            termios.tcsetattr(self._input, termios.TCSADRAIN, [raw[_IFLAG], self._saved[_OFLAG], *raw[2:]])
            say(message)
            termios.tcsetattr(self._input, termios.TCSADRAIN, raw)

    def _is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._input) == os.getpgrp()
        except OSError:  # not our controlling terminal, so there is no background
            return True

    def _relay(self) -> None:
        suspend_at = None
        while True:
            readers, writers = [self._stop, self.master], [self.master] if self._typed else []
            with suppress(OSError, termios.error):  # the user's terminal has hung up
                self._copy_size()
                readers += [self._input] if self._takes_input() and not self._typed else []
            ready, writable, _ = select.select(readers, writers, [], _TICK_SECONDS)
            if self._stop in ready:
                return
            with suppress(OSError, termios.error):
                if self.master in ready:
                    self._pass_output()
                if writable:
                    self._typed = self._typed[os.write(self.master, self._typed) :]
                if self._input in ready and self._take_input():
                    suspend_at = time.monotonic() + _QUIET_SECONDS
                if suspend_at and time.monotonic() > suspend_at:
                    suspend_at = None
                    self._suspend()

    def _takes_input(self) -> bool:
        if not (self._is_input_open and self._is_foreground()):
            return False
        if self._wants_raw and self._saved is None:
            with self._lock:
                self._saved = termios.tcgetattr(self._input)
                tty.setraw(self._input, termios.TCSANOW)
        # In a pipeline, a terminal that is not in line mode belongs to a pager further along.
        return self._wants_raw or bool(termios.tcgetattr(self._input)[_LFLAG] & termios.ICANON)

    def _take_input(self) -> bool:
        """Returns whether Ctrl-Z was among it."""
        keys = termios.tcgetattr(self.master)[_CC]
        self._is_input_open = False  # unless reading works: the terminal may be open for writing only
        typed = os.read(self._input, 4096)
        self._is_input_open = bool(typed) or not self._wants_raw
        self._typed = typed or keys[termios.VEOF]
        return self._wants_raw and keys[termios.VSUSP] in typed

    def _pass_output(self) -> None:
        data = os.read(self.master, 1 << 16)
        with self._lock:
            self._modes.read(data)
            write_all(self._output, data)

    def _suspend(self) -> None:
        """The kernel never stops a session's first job for Ctrl-Z, since no shell is there to resume it. We are.

        A program that reads keys itself has had a moment to hand the terminal back, or has kept the key for itself.
        """
        job = os.tcgetpgrp(self.master)
        session = int.from_bytes(fcntl.ioctl(self.master, _TIOCGSID, bytes(4)), "little")
        if job == session and termios.tcgetattr(self.master)[_LFLAG] & termios.ISIG:
            os.killpg(job, signal.SIGSTOP)
            self._restore()
            os.killpg(os.getpgrp(), signal.SIGTSTP)
            time.sleep(_TICK_SECONDS)  # we stop somewhere in here
            os.killpg(job, signal.SIGCONT)

    def _restore(self) -> None:
        with self._lock:
            if self._saved is not None:
                saved, self._saved = self._saved, None
                termios.tcsetattr(self._input, termios.TCSADRAIN, saved)

    def _discard_answers(self) -> None:
        """The terminal types its answer to a question, and that must not reach the user's shell."""
        if self._saved is None and self._is_foreground():
            self._saved = termios.tcgetattr(self._input)
            tty.setcbreak(self._input, termios.TCSADRAIN)
        while self._saved and select.select([self._input], [], [], _QUIET_SECONDS)[0] and os.read(self._input, 4096):
            pass

    def close(self) -> None:
        """Once the command is dead."""
        os.eventfd_write(self._stop, 1)
        if self._thread:
            self._thread.join()
        os.close(self._slave)
        with suppress(OSError):  # which is how the output ends
            while True:
                self._pass_output()
        with suppress(OSError, termios.error):
            write_all(self._output, self._modes.reset())
            if self._modes.has_asked:
                self._discard_answers()
        with suppress(termios.error):
            self._restore()
        os.close(self.master)
        os.close(self._stop)


_RESETS |= {b"25": b"h", b"7": b"h"}


class ScreenState:
    """What the command's output has done to the user's terminal."""

    def __init__(self) -> None:
        self.changed: set[bytes] = set()
        self.keyboards = 0
        self.has_asked = self.has_escaped = False
        self._tail = b""

    def read(self, data: bytes) -> None:
        data, known = self._tail + data, len(self._tail)
        self._tail = data[-48:]
        self.has_escaped = self.has_escaped or b"\x1b" in data
        self.has_asked = self.has_asked or _QUESTION.search(data) is not None
        for found in _MODE.finditer(data):
            if found[3] and found.end() > known:
                self.keyboards = max(self.keyboards + (1 if found[3] == b">" else -1), 0)
            for mode in _RESETS.keys() & (found[1] or b"").split(b";"):
                (self.changed.discard if found[2] == _RESETS[mode] else self.changed.add)(mode)

    @property
    def is_full_screen(self) -> bool:
        return bool(self.changed & _SCREENS)

    def reset(self) -> bytes:
        modes = b"".join(b"\x1b[?%s%s" % (mode, _RESETS[mode]) for mode in sorted(self.changed))
        return b"\x1b[<u" * min(self.keyboards, 16) + modes + b"\x1b[0m" * self.has_escaped


@contextmanager
def relayed_terminal(streams: tuple[int, int, int], caller: Caller) -> Iterator[Terminal]:
    """Give the command a terminal. Meanwhile, findings for the user's terminal are printed between its output."""
    on_finding = caller.on_finding
    with closing(Terminal(streams)) as terminal:
        if os.isatty(streams[2]):
            caller.on_finding = partial(terminal.between_output, on_finding)
        try:
            yield terminal
        finally:
            caller.on_finding = on_finding
