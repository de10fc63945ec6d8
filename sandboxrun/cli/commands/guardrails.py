"""Stopping everything, and releasing what was stopped."""

from typing import Annotated, Literal

from typer import Argument, Option

from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import Json, Repo, out, print_json
from sandboxrun.cli.text import escape
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.admission.entry import unlock_task
from sandboxrun.pipeline.admission.lockdown import set_lockdown


def unlock(task: Annotated[str, Argument(metavar="TASK")], repo: Repo = None, as_json: Json = False) -> None:
    """Release a task that a security finding terminated."""
    unlock_task(this_process(repo), task)
    print_json({"unlocked": task}) if as_json else out().say(f"Task {escape(task)} may run again.")


def lockdown(
    switch: Annotated[Literal["on", "off"], Argument(metavar="on|off")],
    exempt: Annotated[
        list[str] | None, Option("--except", metavar="HOST", help="Live runs may still reach it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Deny new runs, cut the connections of live ones, and land nothing."""
    if exempt and switch == "off":
        raise UsageError("--except goes with `lockdown on`", "leave it out")
    set_lockdown(this_process(), is_on=switch == "on", exempt=exempt or ())
    print_json({"lockdown": switch}) if as_json else out().say(f"Lockdown is {switch}.")
