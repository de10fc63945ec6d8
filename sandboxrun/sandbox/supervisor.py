"""The supervision of a running command: forwarding signals to it, stopping it, and waiting for its end."""

import os
import signal
from functools import partial
from typing import Literal

from msgspec import Struct

from sandboxrun.caller import Caller
from sandboxrun.errors import CommandNotRunnable
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.libc import is_readable
from sandboxrun.linux.loop import Callback, Loop
from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.threads import ThreadGroup

_GRACE_SECONDS = 5


class Ending(Struct, frozen=True):
    """How the command ended."""

    exit_code: int | None = None  # None if it never started
    cause: Literal["exit", "signal", "limit"] = "exit"  # `signal` is one that was sent to sandboxrun


class Interrupts:
    """A pipe that carries signals to a run, from a signal handler or from another thread."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        self.is_supervised = False  # until the command starts, nobody reads the signals

    def send(self, number: int) -> None:
        os.write(self._writer, bytes([number]))

    def pending(self) -> int:
        """Return a signal that has arrived, or 0. The signal stays pending."""
        if not is_readable(self.reader):
            return 0
        self.send(number := os.read(self.reader, 1)[0])
        return number

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)


class Supervisor:
    """The owner of the event loop while the command runs. It collects the findings on what the command does."""

    def __init__(self, sandbox: Sandbox, caller: Caller, interrupts: Interrupts | None, threads: ThreadGroup) -> None:
        self.loop = Loop()
        self.findings: list[Finding] = []
        self.at_end: list[Callback] = []  # are called once every process is gone
        self._sandbox, self._caller = sandbox, caller
        self._signal = 0
        self._is_stopped = False
        self.loop.on_readable(threads.failed, partial(self._on_thread_failure, threads))
        if interrupts:
            interrupts.is_supervised = True
            self.loop.on_readable(interrupts.reader, lambda: self._forward(os.read(interrupts.reader, 1)[0]))

    def _on_thread_failure(self, threads: ThreadGroup) -> None:
        self.loop.forget(threads.failed)
        self._sandbox.kill()

    def _forward(self, number: int) -> None:
        """Pass a signal on to the command. A second signal does not wait for the grace period."""
        self._sandbox.send_signal(signal.SIGKILL if self._signal else number)
        self._signal = self._signal or number
        self.loop.after(_GRACE_SECONDS, self._sandbox.kill)

    def report(self, finding: Finding) -> None:
        """Record a finding and tell the caller at once. This may be called from any thread."""
        self.findings.append(self._caller.redact(finding))  # it is stored with the run
        self._caller.notify(finding)

    def stop(self, finding: Finding | None = None, *, gently: bool = False) -> None:
        """End the command because of a limit. Without `gently`, this may be called from any thread."""
        self._is_stopped = True
        if finding and finding not in self.findings:
            self.report(finding)
        self._sandbox.send_signal(signal.SIGTERM if gently else signal.SIGKILL)
        if gently:
            self.loop.after(_GRACE_SECONDS, self._sandbox.kill)

    def run(self) -> Ending:
        """Let the command start, and return only once every process is gone."""
        self._sandbox.release()
        self.loop.run_until_readable(self._sandbox.fileno())
        try:
            code = self._sandbox.wait()
        except CommandNotRunnable as error:
            if not self.findings:  # otherwise it was we who denied the command
                raise
            code = error.exit_code
        for callback in self.at_end:
            callback()
        if self._is_stopped:
            return Ending(code, "limit")
        if self._signal:  # work that was cut short never counts as a success, whatever the command exits with
            return Ending(128 + self._signal if code in (0, 128 + signal.SIGKILL) else code, "signal")
        return Ending(code)
