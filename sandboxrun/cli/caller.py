"""This process as a caller of the pipeline: findings and progress go to stderr."""

import os
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandboxrun.cli.summary import finding_line
from sandboxrun.cli.text import Screen
from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.request import Caller

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 1.0


class _ProgressBar:
    """Appears, and loads rich, only once a task has taken a second."""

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
        elif time.monotonic() - self._began > _PATIENCE_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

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
    screen = Screen(2, os.environ)

    def notify(finding: Finding) -> None:
        screen.say(f"sandboxrun: {finding_line(screen, finding)}")

    caller = Caller(cwd=current_folder(), environ=dict(os.environ), repo=repo, notify=notify)
    return replace(caller, progress=_ProgressBar()) if screen.is_terminal and not quiet else caller
