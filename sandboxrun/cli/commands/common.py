"""Arguments and output that the commands share."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from typing import Annotated

from sandboxrun.cli.arguments import Argument, Option
from sandboxrun.cli.output import announce
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen, escape
from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.store.runs import Report


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError("write a whole number")
    return int(text)


type Words = Sequence[str]
RunName = Annotated[str, Argument("RUN", "an id, a unique prefix of one, or `last`")]
RunOrLast = Annotated[str, Argument("RUN", "an id or a unique prefix of one (default: `last`)", nargs="?")]
Json = Annotated[bool, Option("--json", "print JSON")]
Repo = Annotated[str | None, Option("--repo DIR", "default: the git top level, else the current folder")]
PolicyName = Annotated[str | None, Option("--policy FILE", "default: the one that a run would use")]
Profile = Annotated[str | None, Option("--profile NAME", "narrow the policy by one of its profiles")]
AllowedHosts = Annotated[Words, Option("--allow-host HOST", "let the command reach this host", action="append")]
Limit = Annotated[int | None, Option("-n --limit N", "default: 20, and all with --json", type=_count)]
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


def parsed[T](parse: Callable[[str], T], option: str, text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{option} {text} cannot be read", str(error)) from None
