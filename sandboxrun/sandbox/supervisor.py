"""The supervision of a running command: forwarding signals to it, stopping it, and waiting for its end."""

import os
import signal
import threading
from collections.abc import Container, Iterable
from functools import partial
from typing import Literal

from msgspec import Struct

from sandboxrun import log
from sandboxrun.caller import Caller
from sandboxrun.errors import CommandNotRunnable
from sandboxrun.fs import stored
from sandboxrun.judge.changes import ChangeSet, Touch
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.loop import Callback, Loop
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.threads import ThreadGroup
lazy from sandboxrun.sandbox.terminal import Terminal

_GRACE_SECONDS = 5


class Ending(Struct, frozen=True):
    """How the command ended."""

    exit_code: int | None = None  # None if it never started
    cause: Literal["exit", "signal", "limit"] = "exit"
    signal: int = 0  # the one that was sent to sandboxrun, or typed on the command's terminal


class Supervisor:
    """The owner of the event loop while the command runs. It collects the findings on what the command does."""

    def __init__(self, sandbox: Sandbox, caller: Caller, run: RunFolder, threads: ThreadGroup) -> None:
        self.loop = Loop()
        self.findings: list[Finding] = []
        self.at_end: list[Callback] = []  # are called once every process is gone
        self._sandbox, self._caller, self._run = sandbox, caller, run
        self._touches: list[Touch] = []
        self._saving = threading.Lock()
        self._signal = 0
        self._is_stopped = False
        self.loop.on_readable(threads.failed, partial(self._on_thread_failure, threads))
        if interrupts := caller.interrupts:
            interrupts.defer()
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
        if finding.action != "warn":
            self._save()
        self._caller.notify(finding)

    def remember(self, touch: Touch) -> None:
        """Record a forbidden touch, which the command may undo before sandboxrun is killed."""
        self._touches.append(touch)
        self._save()

    def forget_touches(self, paths: Container[str]) -> None:
        if any(touch.path in paths for touch in self._touches):
            self._touches = [touch for touch in self._touches if touch.path not in paths]
            self._save()

    def keep(self, findings: Iterable[Finding]) -> None:
        """Record findings that the caller has been told of already, so that they count against every later landing."""
        self.findings += [finding for finding in findings if finding not in self.findings]
        self._save()

    def _save(self) -> None:
        """Store what counts against the run, so that a kill of sandboxrun does not forgive it."""
        with self._saving, log.best_effort("store the findings"):
            stored.save(self._run.observed, ChangeSet((), tuple(self._touches), tuple(self.findings)))

    def stop(self, finding: Finding | None = None, *, gently: bool = False) -> None:
        """End the command because of a limit. Without `gently`, this may be called from any thread."""
        self._is_stopped = True
        if finding and finding not in self.findings:
            self.report(finding)
        self._sandbox.send_signal(signal.SIGTERM if gently else signal.SIGKILL)
        if gently:
            self.loop.after(_GRACE_SECONDS, self._sandbox.kill)

    def run(self, terminal: Terminal | None) -> Ending:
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
        # Work that was cut short never counts as a success, whatever the command exits with.
        if number := self._signal or (terminal.signal_typed_within(_GRACE_SECONDS) if terminal else 0):
            return Ending(128 + number if code in (0, 128 + signal.SIGKILL) else code, "signal", number)
        return Ending(code)


def load_observed(run: RunFolder) -> ChangeSet:
    """Return the touches and findings that a supervisor stored before sandboxrun was killed."""
    return stored.load(run.observed, ChangeSet) if os.path.exists(run.observed) else ChangeSet()
