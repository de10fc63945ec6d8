"""Signing in to an agent's sandbox-only home."""

import os
from typing import Annotated

from typer import Argument, Option

from sandboxrun.cli.caller import this_process
from sandboxrun.cli.text import Screen, escape
from sandboxrun.pipeline.confinement.login import sign_in, sign_out


def login(
    agent: Annotated[str, Argument(metavar="AGENT", help="Such as claude or codex.")],
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND]", help="Default: the agent's own sign-in command.")
    ] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="HOST", help="Let the sign-in reach this host too.")] = None,
    forget: Annotated[bool, Option("--forget", help="Delete the stored login.")] = False,
) -> None:
    """Sign an agent in, for runs in any repository. Your login outside the sandbox is not touched."""
    if forget:
        message = f"forgot {agent}'s login" if sign_out(this_process(), agent) else f"{agent} was not signed in"
    else:
        sign_in(this_process(), agent, tuple(command or ()), tuple(allow_host or ()))
        message = f"{agent} is signed in; runs use this login whenever no key is set"
    Screen(2, os.environ).say(f"sandboxrun: {escape(message)}")
