"""Seeing a command through to its end, or bringing that end about."""

import os
import signal

from sandboxrun.sandbox.confined import Confined
from sandboxrun.sandbox.loop import Callback, Loop
from sandboxrun.sandbox.plan import Ending

GRACE_SECONDS = 5


class Interrupts:
    """Carries signals to a run, from a signal handler or another thread."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        self.is_heard = False  # until the command starts, nobody listens

    def send(self, number: int) -> None:
        os.write(self._writer, bytes([number]))

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)


class Supervisor:
    def __init__(self, sandbox: Confined, interrupts: Interrupts | None) -> None:
        self.loop = Loop()
        self.at_end: list[Callback] = []  # called once every process is gone
        self._sandbox = sandbox
        self._signal = 0
        self._is_stopped = False
        if interrupts:
            interrupts.is_heard = True
            self.loop.on_readable(interrupts.reader, lambda: self._forward(os.read(interrupts.reader, 1)[0]))

    def _forward(self, number: int) -> None:
        """A second signal does not wait for the grace period."""
        self._sandbox.signal(signal.SIGKILL if self._signal else number)
        self._signal = self._signal or number
        self.loop.after(GRACE_SECONDS, lambda: self._sandbox.signal(signal.SIGKILL))

    def stop(self, *, gently: bool) -> None:
        """End the command because of a limit. Without `gently`, from any thread."""
        self._is_stopped = True
        self._sandbox.signal(signal.SIGTERM if gently else signal.SIGKILL)
        if gently:
            self.loop.after(GRACE_SECONDS, lambda: self._sandbox.signal(signal.SIGKILL))

    def run(self) -> Ending:
        """Returns only once every process is gone."""
        self._sandbox.release()
        self.loop.run_until_readable(self._sandbox.fileno())
        code = self._sandbox.wait()
        for callback in self.at_end:
            callback()
        if self._is_stopped:
            return Ending(code, "limit")
        if self._signal:  # work that was cut short never counts as a success, however politely the command left
            return Ending(128 + self._signal if code in (0, 128 + signal.SIGKILL) else code, "signal")
        return Ending(code)
