"""The table of commands. Only the module of the one that is asked for is loaded."""

import importlib

import typer

from sandboxrun.errors import UsageError

COMMANDS = {
    "kept": ("runs", "show", "diff", "apply", "undo", "drop", "gc"),
    "login": ("login",),
    "doctor": ("doctor",),
    "audit": ("audit",),
    "guardrails": ("lockdown", "unlock"),
}
_HELP = """Run any command on a private view of this repository, with no secrets in reach.
Its changes land only if every path it touched passes the policy.

\b
  sandboxrun -- claude -p "fix the failing test"
  sandboxrun --review -- sh -c 'echo hello > hello.txt'
  sandboxrun --policy father.yaml -- claude -p "create a weather bot"
"""


def _run() -> None:
    """Run a command: `sandboxrun [OPTIONS] -- COMMAND`. `sandboxrun run --help` lists the options."""


def build_app(wanted: str | None = None) -> typer.Typer:
    app = typer.Typer(help=_HELP, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.command("run")(_run)
    modules = {module: names for module, names in COMMANDS.items() if wanted in names} or COMMANDS
    for module, names in modules.items():
        commands = importlib.import_module(f"sandboxrun.cli.commands.{module}")
        for name in names:
            command = getattr(commands, name, None) or getattr(commands, f"{name}_")
            app.add_typer(command, name=name) if isinstance(command, typer.Typer) else app.command(name)(command)
    return app


def run_command(arguments: list[str]) -> int:
    try:
        code = build_app(arguments[0])(arguments, prog_name="sandboxrun", standalone_mode=False)
    except typer.TyperException as error:
        hint = "see `sandboxrun --help`; to run a program, put `--` before it"
        raise UsageError(error.format_message(), hint) from None
    return code if isinstance(code, int) else 0
