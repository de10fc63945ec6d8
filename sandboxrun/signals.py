"""Signals that ask sandboxrun to stop. Each one interrupts the work at once, or waits until that is safe."""

import os
import select
import signal
from functools import cache
from types import FrameType

from sandboxrun.errors import Interrupted


class Interrupts:
    """A pipe that carries signals to a run, from a signal handler or from another thread."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        self.is_deferred = True  # signals only wait in the pipe

    def handle_signals(self) -> None:
        """Receive this process's signals from now on. One that is ignored, as under nohup, stays so."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.send(number)
        while frame and "importlib" not in frame.f_code.co_filename:
            frame = frame.f_back
        if not self.is_deferred and not frame:  # an import would swallow the exception, or leave half a module
            self.defer()

    def send(self, number: int) -> None:
        os.write(self._writer, bytes([number]))

    def pending(self) -> int:
        """Return a signal that has arrived, or 0. The signal stays pending."""
        poller = select.poll()
        poller.register(self.reader, select.POLLIN)
        if not poller.poll(0):
            return 0
        self.send(number := os.read(self.reader, 1)[0])
        return number

    def defer(self) -> None:
        """Raise Interrupted if a signal has arrived. Later signals wait, so what follows is never cut short."""
        self.is_deferred = True
        if number := self.pending():
            raise Interrupted(number)

    def allow(self) -> None:
        """Raise Interrupted if a signal has arrived, and let the next one raise it wherever the program is."""
        self.defer()
        self.is_deferred = False

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)


@cache
def process_interrupts() -> Interrupts:
    """Take over this process's signals, at the first call. Only the command line does this."""
    interrupts = Interrupts()
    interrupts.handle_signals()
    return interrupts
