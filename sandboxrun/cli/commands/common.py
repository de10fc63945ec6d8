"""Arguments and output that the commands share."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from sandboxrun.cli.output import announce
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen, escape
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.store.runs import Report

T = TypeVar("T")
Words = list[str] | None  # typer passes None where a repeatable option was not given
RunName = Annotated[str, typer.Argument(metavar="RUN", help="An id, a unique prefix of one, or `last`.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Repo = Annotated[str | None, typer.Option(metavar="DIR", help="Default: the git top level, else the current folder.")]
Limit = Annotated[int | None, typer.Option("--limit", "-n", min=0, help="Default: 20, and all with --json.")]
DEFAULT_LIMIT = 20


def out() -> Screen:
    return Screen(1)


def print_json(value: object) -> None:
    out().say(stored.to_json(value, indent=2 if out().is_terminal else None))


def print_result(as_json: bool, value: object, *lines: str) -> None:
    """Print the value as JSON, or else escape the lines and print those."""
    if as_json:
        print_json(value)
    else:
        out().say(*map(escape, lines))


def conclude(report: Report, as_json: bool, *, is_undo: bool = False, retry: str = "") -> int:
    if as_json:
        print_json(report)
    screen = Screen(2)
    announce(screen, report, () if as_json else summary(screen, report, is_undo=is_undo, retry=retry))
    return report.exit_code


def parsed(parse: Callable[[str], T], option: str, text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{option} {text} cannot be read", str(error)) from None
