"""Reading a command line with argparse. A command declares each argument in the annotation of its parameter."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from sandboxrun.errors import UsageError

_VERBATIM = "\0"  # marks the words after `--`, since argparse would drop a further `--` among them


class Parser(argparse.ArgumentParser):
    """A parser that raises UsageError, with this hint."""

    def __init__(self, hint: str, **settings: Any) -> None:
        formatter = partial(argparse.HelpFormatter, width=100)  # asking the terminal loads shutil
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        self._hint = hint

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self._hint)

    def refuse(self, words: list[str], problem: str) -> None:
        """Fail if words are left over. Only the first is quoted, since a command line may hold a secret."""
        if words:
            problem = "there is no option" if words[0].startswith("-") else problem
            self.error(f"{problem} {_unmarked(words[0]).partition('=')[0]}")


class Argument:
    """A positional argument. The settings are those of argparse's `add_argument`."""

    def __init__(self, name: str, help: str = "", **settings: Any) -> None:
        self.flags: list[str] = []
        self.settings = {"metavar": name, "help": help, "type": _unmarked, **settings}


class Option(Argument):
    """An option, whose `usage` reads as `--json` or as `-o --output FILE`."""

    def __init__(self, usage: str, help: str = "", **settings: Any) -> None:
        words = usage.split()
        self.flags = [word for word in words if word.startswith("-")]
        kind = {"action": "store_true"} if words == self.flags else {"metavar": words[-1]}
        self.settings = {"help": help, **kind, **settings}


def parser_for(name: str, command: Callable[..., object]) -> Parser:
    parser = Parser(f"see `sandboxrun {name} --help`", prog=f"sandboxrun {name}", description=command.__doc__)
    for parameter, annotation in command.__annotations__.items():
        for argument in getattr(annotation, "__metadata__", ()):
            parser.add_argument(*argument.flags, dest=parameter, **argument.settings)
    return parser


def read_arguments(parser: Parser, words: list[str]) -> dict[str, Any]:
    """Return the arguments that were given, by the names of their parameters. Options may stand anywhere."""
    if any(action.nargs == argparse.REMAINDER for action in parser._actions):
        given, rest = parser.parse_known_args(words)
    else:
        at = [*words, "--"].index("--")
        given, rest = parser.parse_known_intermixed_args([*words[:at], *(_VERBATIM + w for w in words[at + 1 :])])
    parser.refuse(rest, "one argument too many:")
    return {name: value for name, value in vars(given).items() if value is not None}


def _unmarked(word: str) -> str:
    return word.removeprefix(_VERBATIM)
