"""The kinds of value in a policy. An Annotated function checks one, and raises ValueError with the fix."""

import re
from typing import Annotated

from sandboxrun.policy.patterns import check_pattern
from sandboxrun.policy.units import parse_size, parse_time


def check_exact_path(path: str) -> None:
    check_pattern(path)
    if "*" in path:
        raise ValueError("this key takes exact paths; list each one")


def _check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has only letters, digits and _")


def check_variable_pattern(name: str) -> None:
    _check_variable(name.replace("*", "_"))


def check_host_path(path: str) -> None:
    if not path.startswith(("/", "~/")):
        raise ValueError("a host path starts with / or ~/")


def _check_count(number: int) -> None:
    if number < 0:
        raise ValueError("it cannot be negative")


def check_port(port: int) -> None:
    if not 1024 <= port <= 65535:
        raise ValueError("a forwarded port is between 1024 and 65535; list others under network.allow")


def _check_command(rule: str) -> None:
    if not rule.split() or rule.split()[0].startswith("-") or re.search(r"[*|;&'\"]", rule):
        raise ValueError("write a program, its subcommand, then flags, such as `git commit --no-verify`; no shell")


Command = Annotated[str, _check_command]
Count = Annotated[int, _check_count]
Size = Annotated[str, parse_size]
Time = Annotated[str, parse_time]
Pattern = Annotated[str, check_pattern]
Patterns = tuple[Pattern, ...]
Variable = Annotated[str, _check_variable]
