"""The table of commands. Only the module of the one that is asked for is loaded."""

import importlib
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

from sandboxrun.errors import UsageError
from sandboxrun.signals import process_interrupts

_COMMANDS = {
    "authoring": ("init", "check", "explain", "learn", "schema", "completion"),
    "kept": ("runs", "show", "diff", "apply", "undo", "exec", "drop", "gc", "export", "import"),
    "doctor": ("doctor",),
    "audit": ("audit",),
    "access": ("allow", "login", "lockdown", "unlock"),
}
_HELP = """Run any command on a private view of this repository, with no secrets in reach.
Its changes land only if every path it touched passes the policy.

\b
  sandboxrun -- claude -p "fix the failing test"
  sandboxrun --review -- sh -c 'echo hello > hello.txt'
  sandboxrun --policy father.yaml -- claude -p "create a weather bot"

Start in a project's folder with the second line: it needs no policy and no key.
If it cannot run, `sandboxrun doctor` says why. `sandboxrun init` writes a policy.
"""


def run_command(arguments: list[str]) -> int:
    app = _build_app(arguments[0])
    if arguments[0] not in ("import", "learn"):  # these start a run, which reports a signal itself
        process_interrupts().allow()
    try:
        code = app(arguments, prog_name="sandboxrun", standalone_mode=False)
    except typer.TyperException as error:
        hint = "see `sandboxrun --help`; to run a program, put `--` before it"
        raise UsageError(error.format_message(), hint) from None
    return code if isinstance(code, int) else 0


def vocabulary() -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the words that may follow each command, and those that may follow each option that takes a value."""
    group: Any = typer.main.get_command(_build_app())
    commands: dict[str, list[str]] = {}
    values: dict[str, list[str]] = {}
    for name, command in group.commands.items():
        words = commands[name] = ["--help", *getattr(command, "commands", ())]
        for parameter in command.params:
            kind = get_type_hints(command.callback).get(parameter.name)
            choices = list(get_args(kind)) if get_origin(kind) is Literal else []
            options = [option for option in parameter.opts if option.startswith("-")]
            words += options or choices
            values |= {option: choices for option in options if not parameter.is_flag}
    for action in _run_options():
        commands["run"] += action.option_strings
        values |= {option: list(action.choices or ()) for option in action.option_strings if action.nargs != 0}
    return commands | {"": [*commands, *commands["run"], "--version"]}, values


def _build_app(wanted: str | None = None) -> typer.Typer:
    app = typer.Typer(
        help=_help() if wanted in ("-h", "--help") else _HELP,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("run")(_run)
    modules = {module: names for module, names in _COMMANDS.items() if wanted in names} or _COMMANDS
    for module, names in modules.items():
        commands = importlib.import_module(f"sandboxrun.cli.commands.{module}")
        for name in names:
            command = getattr(commands, name, None) or getattr(commands, f"{name}_")
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:  # what follows the program that `learn` runs belongs to that program
                app.command(name, context_settings={"allow_interspersed_args": name != "learn"})(command)
    return app


def _run() -> None:
    """Run a command: `sandboxrun [OPTIONS] -- COMMAND`. `sandboxrun run --help` lists the options."""


def _run_options() -> list[Any]:
    from sandboxrun.cli.options import parser

    return [action for action in parser()._actions if action.dest != "help"]


def _help() -> str:
    lines = ["", "\b", "Options of a run, before the `--`:"]
    for action in _run_options():
        usage = f"{action.option_strings[0]} {action.metavar or ''}"
        lines.append(f"  {usage:<20}{action.help or ' | '.join(action.choices or ())}")
    return _HELP + "\n".join([*lines, "", "`sandboxrun --version` prints the version."])
