"""A terminal of the command's own, relayed to the user's. The command never holds the user's terminal."""

import fcntl
import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from sandboxrun.fs.durable import write_all
from sandboxrun.sandbox.screen import ScreenState

T = TypeVar("T")
_TICK_SECONDS = 0.05  # how soon a new size, or a return to the foreground, is noticed
_QUIET_SECONDS = 0.15
_TIOCGSID = 0x5429
_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6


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
        self._thread = threading.Thread(target=self._relay, daemon=True)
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
        self._thread.start()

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
        if self._thread.is_alive():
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
