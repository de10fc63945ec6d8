"""The table of commands. Only the module of the one that is asked for is loaded."""

import importlib
from collections.abc import Callable
lazy from difflib import get_close_matches

from sandboxrun.cli.arguments import parser_for, read_arguments
from sandboxrun.cli.text import Screen
from sandboxrun.errors import UsageError
from sandboxrun.signals import process_interrupts
lazy from sandboxrun.cli.options import run_parser

_MODULES = {
    "authoring": ("init", "check", "explain", "learn", "schema", "completion"),
    "kept": ("runs", "show", "diff", "apply", "undo", "exec", "drop", "gc", "export", "import"),
    "doctor": ("doctor",),
    "audit": ("audit",),
    "access": ("allow", "login", "lockdown", "unlock"),
}
_COMMANDS = {name: module for module, names in _MODULES.items() for name in names}
_HELP = """\
usage: sandboxrun [OPTIONS] -- COMMAND [ARG...]

Run any command on a private view of this repository, with no secrets in reach.
Its changes land only if every path it touched passes the policy.

  sandboxrun -- claude -p "fix the failing test"
  sandboxrun --review -- sh -c 'echo hello > hello.txt'
  sandboxrun --policy father.yaml -- claude -p "create a weather bot"

Start in a project's folder with the second line: it needs no policy and no key.
If it cannot run, `sandboxrun doctor` says why. `sandboxrun init` writes a policy.

Options of a run, before the `--`:
{options}

Commands, each with its own --help:
  run         Run a command, as above. The word may be left out.
{commands}

`sandboxrun --version` prints the version."""


def run_command(arguments: list[str]) -> int:
    name, *words = arguments
    if name in ("-h", "--help"):
        Screen(1).say(_help())
        return 0
    if name not in _COMMANDS:
        guess = "".join(f"did you mean `{close}`? Or " for close in get_close_matches(name, _COMMANDS, 1, 0.7))
        hint = f"{guess}see `sandboxrun --help`; to run a program, put `--` before it"
        raise UsageError(f"there is no command {name}", hint)
    command = _load(name)
    given = read_arguments(parser_for(name, command), words)
    if name not in ("import", "learn"):  # these start a run, which reports a signal itself
        process_interrupts().allow()
    return command(**given) or 0


def vocabulary() -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the words that may follow each command, and those that may follow each option that takes a value."""
    parsers = {name: parser_for(name, _load(name)) for name in _COMMANDS} | {"run": run_parser()}
    commands: dict[str, list[str]] = {name: [] for name in parsers}
    values: dict[str, list[str]] = {}
    for name, parser in parsers.items():
        for action in parser._actions:
            commands[name] += action.option_strings or action.choices or ()
            values |= {option: list(action.choices or ()) for option in action.option_strings if action.nargs != 0}
    return commands | {"": [*commands, *commands["run"], "--version"]}, values


def _load(name: str) -> Callable[..., int | None]:
    functions = vars(importlib.import_module(f"sandboxrun.cli.commands.{_COMMANDS[name]}"))
    command: Callable[..., int | None] = functions.get(name) or functions[f"{name}_"]
    return command


def _help() -> str:
    options = []
    for action in run_parser()._actions[1:]:  # the first is --help
        usage = f"{action.option_strings[0]} {action.metavar or ''}"
        options.append(f"  {usage:<20}{action.help or ' | '.join(action.choices or ())}")
    commands = (f"  {name:<12}{str(_load(name).__doc__).splitlines()[0]}" for name in _COMMANDS)
    return _HELP.format(options="\n".join(options), commands="\n".join(commands))
