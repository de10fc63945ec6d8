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
from typing import Any

from msgspec import Struct

from sandboxrun.caller import Caller
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.libc import write_all
from sandboxrun.threads import start_thread

_TICK_SECONDS = 0.05  # how soon a new size, or a return to the foreground, is noticed
_QUIET_SECONDS = 0.15
TIOCGSID = 0x5429
_MODE = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])|\x1b\[([<>])\d*u")
_QUERY = re.compile(rb"\x05|\x1b[\]PZ_]|(?:\x1b\[|\xc2\x9b)[ -?]*[cnpqtuwxy|]")
_SCREENS = {b"47", b"1047", b"1049"}
# The letter that restores each private mode for a shell: screens, mouse, focus and paste off; cursor and wrap on.
_RESETS = dict.fromkeys((*_SCREENS, *b"1 9 1000 1002 1003 1004 1005 1006 1015 2004 2026".split()), b"l")
_RESETS |= {b"25": b"h", b"7": b"h"}
_VISIBLE_LINES = 20  # after as many more, the summary repeats a finding


class _ScreenState(Struct):
    """What the command's output has done to the user's terminal."""

    changed: set[bytes] = set()
    keyboards: int = 0  # how many keyboard protocol modes are pushed
    has_queried: bool = False
    has_escaped: bool = False
    _tail: bytes = b""  # an escape sequence can span two reads

    def read(self, data: bytes) -> None:
        data, known = self._tail + data, len(self._tail)
        self._tail = data[-48:]
        self.has_escaped = self.has_escaped or b"\x1b" in data
        self.has_queried = self.has_queried or _QUERY.search(data) is not None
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


class Terminal:
    def __init__(self, streams: tuple[int, int, int], on_screen: dict[Finding, int]) -> None:
        """Open a pty to replace those streams that are terminals. There must be at least one."""
        ttys = [fd for fd in streams if os.isatty(fd)]
        self._input = ttys[0]
        self._output = next(filter(os.isatty, streams[1:]), ttys[0])
        self._wants_raw = os.isatty(streams[0]) and os.isatty(streams[1])
        self.master, self._slave = os.openpty()
        stdin, stdout, stderr = (self._slave if fd in ttys else fd for fd in streams)
        self.streams = (stdin, stdout, stderr)
        self._saved: list[Any] | None = None
        self._screen, self._on_screen = _ScreenState(), on_screen
        self._size = self._typed = b""
        self._is_input_open = True
        self._typed_signal = (0, 0.0)  # the last one that a key sent to the command, and when
        self._lock = threading.Lock()
        self._stop = os.eventfd(0)
        self._thread: threading.Thread | None = None
        settings = termios.tcgetattr(self._input if self._is_foreground() and self._wants_raw else self._slave)
        if not self._wants_raw:  # the user's terminal keeps its mode, so it echoes and processes output itself
            settings[tty.LFLAG] &= ~termios.ECHO
            settings[tty.OFLAG] &= ~termios.OPOST
        termios.tcsetattr(self._slave, termios.TCSANOW, settings)
        self._copy_size()
        os.set_blocking(self.master, False)

    def _copy_size(self) -> None:
        if (size := fcntl.ioctl(self._output, termios.TIOCGWINSZ, bytes(8))) != self._size:
            self._size = size
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def start(self) -> None:
        self._thread = start_thread("terminal", self._relay)

    def between_output(self, show: Callable[[Finding], object], finding: Finding) -> None:
        """Print a finding on the user's terminal, unless a program is drawing the whole screen."""
        with self._lock, suppress(termios.error):
            if self._screen.is_full_screen or not _has_flag(self.master, termios.ICANON):
                return
            if self._saved is None:
                show(finding)
                return
            raw = termios.tcgetattr(self._input)
            termios.tcsetattr(self._input, termios.TCSADRAIN, [raw[tty.IFLAG], self._saved[tty.OFLAG], *raw[2:]])
            show(finding)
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
                readers += [self._input] if self._prepare_input() and not self._typed else []
            ready, writable, _ = select.select(readers, writers, [], _TICK_SECONDS)
            if self._stop in ready:
                return
            with suppress(OSError, termios.error):  # either side has hung up, or would block
                if self.master in ready:
                    self._pass_output()
                if writable:
                    self._typed = self._typed[os.write(self.master, self._typed) :]
                if self._input in ready and self._read_input():
                    suspend_at = time.monotonic() + _QUIET_SECONDS
                if suspend_at and time.monotonic() > suspend_at:
                    suspend_at = None
                    self._suspend()

    def _prepare_input(self) -> bool:
        if not (self._is_input_open and self._is_foreground()):
            return False
        if self._wants_raw and self._saved is None:
            with self._lock:
                self._saved = termios.tcgetattr(self._input)
                tty.setraw(self._input, termios.TCSANOW)
        # In a pipeline, a terminal that is not in line mode belongs to a pager further along.
        return self._wants_raw or _has_flag(self._input, termios.ICANON)

    def _read_input(self) -> bool:
        """Read what the user has typed, and tell whether it includes Ctrl-Z."""
        keys = termios.tcgetattr(self.master)[tty.CC]
        self._is_input_open = False  # this stays if the read fails, as on a terminal that is open only for writing
        typed = os.read(self._input, 4096)
        self._is_input_open = bool(typed) or not self._wants_raw
        self._typed = typed or keys[termios.VEOF]
        for key, number in ((termios.VINTR, signal.SIGINT), (termios.VQUIT, signal.SIGQUIT)):
            if keys[key] != b"\0" and keys[key] in typed and self._keys_signal_the_command():
                self._typed_signal = (number, time.monotonic())
        return self._wants_raw and keys[termios.VSUSP] in typed

    def _keys_signal_the_command(self) -> bool:
        """Tell whether Ctrl-C signals the command itself. A program may read the key, or run another job."""
        with suppress(OSError):  # the command has not started yet, or has ended
            session = int.from_bytes(fcntl.ioctl(self.master, TIOCGSID, bytes(4)), "little")
            return os.tcgetpgrp(self.master) == session and _has_flag(self.master, termios.ISIG)
        return False

    def signal_typed_within(self, seconds: float) -> int:
        number, moment = self._typed_signal
        return number if time.monotonic() - moment <= seconds else 0

    def _pass_output(self) -> None:
        data = os.read(self.master, 1 << 16)
        with self._lock:
            self._screen.read(data)
            write_all(self._output, data)
            for finding, lines in list(self._on_screen.items()):
                self._on_screen[finding] = lines + data.count(b"\n")
                if self._on_screen[finding] > _VISIBLE_LINES or self._screen.is_full_screen:
                    del self._on_screen[finding]

    def _suspend(self) -> None:
        """Stop the command and ourselves for Ctrl-Z. The kernel ignores it in a session that has no shell.

        A program that reads keys itself has by now had a moment to restore the terminal, or has kept the key.
        """
        if self._keys_signal_the_command():
            job = os.tcgetpgrp(self.master)
            os.killpg(job, signal.SIGSTOP)
            self._restore()
            os.killpg(os.getpgrp(), signal.SIGTSTP)
            time.sleep(_TICK_SECONDS)  # SIGTSTP stops this process during the sleep
            os.killpg(job, signal.SIGCONT)

    def _restore(self) -> None:
        with self._lock:
            if self._saved is not None:
                saved, self._saved = self._saved, None
                termios.tcsetattr(self._input, termios.TCSADRAIN, saved)

    def _discard_replies(self) -> None:
        """Discard the terminal's replies to the command's queries, which must not reach the user's shell as input."""
        if self._saved is None and self._is_foreground():
            self._saved = termios.tcgetattr(self._input)
            tty.setcbreak(self._input, termios.TCSADRAIN)
        while self._saved and select.select([self._input], [], [], _QUIET_SECONDS)[0] and os.read(self._input, 4096):
            pass

    def close(self) -> None:
        """Pass on the remaining output and restore the user's terminal. Call this once the command is dead."""
        os.eventfd_write(self._stop, 1)
        if self._thread:
            self._thread.join()
        os.close(self._slave)
        with suppress(OSError):  # reading fails once the output is drained
            while True:
                self._pass_output()
        with suppress(OSError, termios.error):  # the user's terminal has hung up
            write_all(self._output, self._screen.reset())
            if self._screen.has_queried:
                self._discard_replies()
        with suppress(termios.error):
            self._restore()
        os.close(self.master)
        os.close(self._stop)


@contextmanager
def relayed_terminal(streams: tuple[int, int, int], caller: Caller) -> Iterator[Terminal]:
    """Give the command a terminal. Meanwhile, findings for the user's terminal are printed between its output."""
    on_finding = caller.on_finding
    with closing(Terminal(streams, caller.on_screen)) as terminal:
        if os.isatty(streams[2]):
            caller.on_finding = partial(terminal.between_output, on_finding)
        try:
            yield terminal
        finally:
            caller.on_finding = on_finding


def _has_flag(fd: int, flag: int) -> bool:
    return bool(termios.tcgetattr(fd)[tty.LFLAG] & flag)
