"""This process as a caller of the pipeline: findings and progress go to stderr."""

import os
import time
from contextlib import suppress

lazy from rich.console import Console
lazy from rich.progress import Progress

from sandboxrun import log
from sandboxrun.agents.access import agent_secrets
from sandboxrun.caller import Caller
from sandboxrun.cli.summary import finding_line
from sandboxrun.cli.text import Screen, escape
from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Finding
from sandboxrun.sandbox.programs import Program
from sandboxrun.signals import process_interrupts
from sandboxrun.store.runs import Report
lazy from sandboxrun.pipeline.reporting import Origin, Reporter, failure

_BAR_DELAY_SECONDS = 1.0
_callers: list[Caller] = []


class _ProgressBar:
    """A progress bar that appears, and loads rich, only once a task has taken a second."""

    def __init__(self) -> None:
        self._task, self._began = "", 0.0
        self._bar: Progress | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.close()
            self._task, self._began = task, time.monotonic()
        if done >= total:
            self.close()
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif time.monotonic() - self._began > _BAR_DELAY_SECONDS:
            self._bar = Progress(console=Console(stderr=True), transient=True)
            self._bar.add_task(task, total=total, completed=done)
            self._bar.start()
            self._bar.console.show_cursor(True)  # however we end, the terminal keeps its cursor

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._task, self._bar = "", None


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been deleted", "change to one that exists") from None


def this_process(repo: str | None = None, *, quiet: bool = False) -> Caller:
    screen = Screen(2)

    def show(finding: Finding) -> None:
        screen.say(f"sandboxrun: {finding_line(screen, finding)}")
        caller.on_screen[finding] = 0

    _callers.append(caller := Caller(current_folder(), os.environ, agent_secrets, repo, show))
    caller.interrupts = process_interrupts()
    if screen.is_terminal and not quiet:
        caller.on_progress = _ProgressBar()
    return caller


def latest_caller() -> Caller:
    """Return the caller of the command that is under way, which knows the most secrets."""
    if _callers:
        return _callers[-1]
    with suppress(FileNotFoundError):  # the current folder has been deleted
        return Caller(os.getcwd(), os.environ, agent_secrets)
    return Caller("/", os.environ, agent_secrets)


def print_log() -> None:
    """Print the log to stderr from now on, for `--verbose`."""
    screen, began = Screen(2), time.monotonic()
    end = "\r\n" if screen.is_terminal else "\n"  # the command may have put the terminal into raw mode

    def write(message: str) -> None:
        line = f"sandboxrun: [{time.monotonic() - began:.3f}s] {escape(latest_caller().redact(message))}"
        screen.say(screen.paint(line, "dim"), end=end)

    log.writers.append(write)


def error_report(argv: tuple[str, ...], error: UsageError) -> Report:
    """Build the report on an error that came before there was a request."""
    caller = latest_caller()
    return Reporter(caller, None, "run", Origin(command=Program(argv))).record(failure(caller, error))
