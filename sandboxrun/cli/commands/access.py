"""The commands that give or take access: `allow`, `login`, `lockdown` and `unlock`."""

from typing import Annotated

from sandboxrun.admission.granting import add_grant, remove_grant
from sandboxrun.admission.locks import set_lockdown, unlock_task
from sandboxrun.cli.arguments import Argument, Option
from sandboxrun.cli.caller import this_process
from sandboxrun.cli.commands.common import AllowedHosts, Json, Repo, Words, print_result
from sandboxrun.cli.text import Screen, escape
from sandboxrun.errors import UsageError
from sandboxrun.policy.grants import load_grants
from sandboxrun.policy.hints import GRANT_KEYS, GrantKind
lazy from sandboxrun.agents.login import sign_out
lazy from sandboxrun.pipeline.login import sign_in


def allow(
    kind: Annotated[GrantKind | None, Argument("|".join(GRANT_KEYS), nargs="?", choices=[*GRANT_KEYS])] = None,
    value: Annotated[str | None, Argument("VALUE", "a host, a path, NAME[=VALUE], or github", nargs="?")] = None,
    listing: Annotated[bool, Option("--list", "show what is allowed")] = False,
    remove: Annotated[bool, Option("--remove", "take it back")] = False,
    repo: Repo = None,
    as_json: Json = False,
) -> None:
    """Add a host, a folder, a secret file, a variable or a token to the default policy, for this repository alone."""
    caller = this_process(repo)
    if listing and not (kind or remove):
        grants = load_grants(caller.find_repository(), caller.environ).descriptions
        print_result(as_json, {"grants": grants}, *grants or ["Nothing is allowed beyond the default policy."])
    elif listing or kind is None or value is None:
        raise UsageError("give either a kind and a value, or --list", "as in `sandboxrun allow host pypi.org`")
    elif remove:
        grants = remove_grant(caller, kind, value).descriptions
        print_result(as_json, {"removed": grants}, f"No longer allowed in this repository: {grants[0]}")
    else:
        grants = add_grant(caller, kind, value).descriptions
        print_result(as_json, {"allowed": grants}, f"Allowed in this repository, under the default policy: {grants[0]}")


def unlock(task: Annotated[str, Argument("TASK")], repo: Repo = None, as_json: Json = False) -> None:
    """Let a task run again after a security finding has locked it."""
    unlock_task(this_process(repo), task)
    print_result(as_json, {"unlocked": task}, f"Task {task} may run again.")


def lockdown(
    switch: Annotated[str, Argument("on|off", choices=("on", "off"))],
    exempt: Annotated[Words, Option("--except HOST", "live runs may still reach it", action="append")] = (),
    as_json: Json = False,
) -> None:
    """Deny new runs, cut the connections of live ones, and land nothing."""
    if exempt and switch == "off":
        raise UsageError("--except goes with `lockdown on`", "leave it out")
    set_lockdown(this_process(), is_on=switch == "on", exempt=exempt)
    print_result(as_json, {"lockdown": switch}, f"Lockdown is {switch}.")


def login(
    agent: Annotated[str, Argument("AGENT", "such as claude or codex")],
    command: Annotated[Words, Argument("COMMAND", "after `--` (default: its own sign-in)", nargs="*", default=())],
    allow_host: AllowedHosts = (),
    forget: Annotated[bool, Option("--forget", "delete the stored login")] = False,
) -> None:
    """Sign an agent in, for runs in any repository. Your login outside the sandbox is not touched."""
    if forget:
        message = f"forgot {agent}'s login" if sign_out(this_process(), agent) else f"{agent} was not signed in"
    else:
        sign_in(this_process(), agent, tuple(command), tuple(allow_host))
        message = f"{agent} is signed in; runs use this login whenever no key is set"
    Screen(2).say(f"sandboxrun: {escape(message)}")
