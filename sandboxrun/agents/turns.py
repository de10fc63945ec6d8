"""An agent's side of landing by turn: the hooks that signal its turns, our answers to them, and its command lines."""

import json
import os
import re
from collections.abc import Mapping, Sequence

from sandboxrun.agents.profile import NO_AGENT, Agent, Profile, Turns, expand, needs_no_model
from sandboxrun.agents.settings import without, write_settings
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Text
from sandboxrun.sandbox.home import get_file, put_file

# Hooks find the script through a variable, so that their text, which an agent may hash, is the same in every run.
_HOOK_VARIABLE = "SANDBOXRUN_TURN_HOOK"
_HOOK_FILE = f"{RUNTIME_FOLDER}/turn"
_HOOK = """\
exec 2>/dev/null
cat >/dev/null  # an agent may report an error if nothing reads the event that it sends
{{ echo "$1" >&3 && cat <&3; }} 3<>/dev/tcp/127.0.0.1/{port}
exit 0
"""
_PACKAGE_OPTIONS = ("-p", "--package", "--from", "--spec")


def install_hooks(turns: Turns, home: str, port: int, values: Mapping[str, str]) -> tuple[Text, dict[str, str]]:
    """Write the hooks into the home. Return the script that they run, and the variables that they need."""
    write_settings(home, turns.home, values, joins_lists=True)
    for path, text in turns.files.items():
        put_file(home, path, text.encode())
    return Text(_HOOK.format(port=port).encode(), _HOOK_FILE), expand(turns.env, values) | {_HOOK_VARIABLE: _HOOK_FILE}


def remove_hooks(turns: Turns, home: str, values: Mapping[str, str]) -> None:
    """Take out of a kept home what `install_hooks` wrote in an earlier run."""
    for path, settings in turns.home.items():
        if present := get_file(home, path):
            put_file(home, path, without(path, present, expand(settings, values)))
    for path in turns.files:
        put_file(home, path, None)


def reply(profile: Profile, person: str, agent: str = "") -> bytes:
    """Return the answer to `end`, which shows one text to the person and makes the model go on with the other."""
    if not (turns := profile.turns):
        return b""
    fields: dict[str, object] = {}
    for template, text in ((turns.to_person, person), (turns.to_agent, agent)):
        if text.strip():
            fields |= expand(template, {"text": _printable(text)})
    if turns.format == "lines":
        return "".join(f"{key} {line}\n" for key, text in fields.items() for line in str(text).splitlines()).encode()
    return json.dumps(fields).encode() if fields else b""


def is_interactive(agent: Agent, argv: Sequence[str]) -> bool:
    """Tell whether the command opens the agent's own screen. An argument that could mean either counts as headless."""
    arguments = argv[_command_length(agent, argv) or 1 :]
    if agent is NO_AGENT or needs_no_model([agent.name, *arguments]):
        return False
    return set(agent.profile.headless).isdisjoint(word for argument in arguments for word in _spellings(argument))


def resume_command(agent: Agent, argv: Sequence[str]) -> tuple[str, ...] | None:
    """Return the command that goes on with the latest conversation.

    Return None for a wrapper script, since we do not know which arguments it takes.
    """
    start = tuple(argv[: _command_length(agent, argv)])
    if not (start and agent.profile.resume):
        return None
    if os.path.basename(start[0]) == "npm" and "--" not in start:
        start += ("--",)  # npm would take the options for its own
    return (*start, *agent.profile.resume)


def _printable(text: str) -> str:
    """Spell out each character that could steer a terminal, or that is not valid in UTF-8."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def _command_length(agent: Agent, argv: Sequence[str]) -> int:
    """Count the words up to the one that names the agent, such as three in `npx -y NAME@1`. Return 0 if none does."""
    for count, (previous, word) in enumerate(zip(("", *argv), argv, strict=False), 1):
        package = re.split(r"(?<=.)[@=<>~\[]", word)[0]
        is_named = os.path.basename(word) == agent.name or package in (agent.name, *agent.profile.packages)
        if is_named and previous not in _PACKAGE_OPTIONS:
            return count
    return 0


def _spellings(argument: str) -> list[str]:
    """Return the options or the subcommand that an argument may stand for, such as `-c` and `-p` for `-cp`."""
    if letters := re.match(r"-([A-Za-z]+)", argument):
        return [f"-{letter}" for letter in letters[1]]
    return [argument.partition("=")[0] if argument.startswith("--") else argument]
