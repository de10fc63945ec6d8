"""Releasing what a guardrail has stopped."""

from typing import Annotated

from typer import Argument

from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import Repo, out
from sandboxrun.cli.text import escape
from sandboxrun.pipeline.entry import unlock_task


def unlock(task: Annotated[str, Argument(metavar="TASK")], repo: Repo = None) -> None:
    """Release a task that a security finding terminated."""
    unlock_task(this_process(repo), task)
    out().say(f"Task {escape(task)} may run again.")
