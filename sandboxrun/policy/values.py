"""The kinds of value in a policy. The function in each `Annotated` checks one, and raises ValueError with the fix."""

import re
from typing import Annotated

from sandboxrun.policy.patterns import check_pattern

_BYTES = {"": 1, "b": 1, "kb": 1000, "mb": 1000**2, "gb": 1000**3, "tb": 1000**4}
_BYTES |= {prefix + ending: 1024**power for power, prefix in enumerate("kmgt", 1) for ending in ("", "i", "ib")}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str) -> int:
    return int(_amount(text, _BYTES, "write a size such as 512KiB or 2GB"))


def parse_time(text: str) -> float:
    return _amount(text, _SECONDS, "write a time with its unit, such as 90s, 10m, 1h or 7d")


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def show_time(seconds: int) -> str:
    parts = zip((seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60), "dhms", strict=True)
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"


def check_exact_path(path: str) -> None:
    check_pattern(path)
    if "*" in path:
        raise ValueError("this key takes exact paths; list each one")


def _amount(text: str, units: dict[str, float] | dict[str, int], advice: str) -> float:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(advice)
    return float(match[1]) * units[match[2]]


def check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has only letters, digits and _")


def _check_host_path(path: str) -> None:
    if not path.startswith(("/", "~/")):
        raise ValueError("a host path starts with / or ~/")


def _check_count(number: int) -> None:
    if number < 0:
        raise ValueError("it cannot be negative")


def _check_port(port: int) -> None:
    if not 1024 <= port <= 65535:
        raise ValueError("such a port is between 1024 and 65535; to reach a lower one, list it under network.allow")


def _check_method(method: str) -> None:
    if not re.fullmatch("[A-Z][A-Z-]*", method):
        raise ValueError("write an HTTP method in capitals, such as GET")


def _check_url_path(path: str) -> None:
    names = path.removesuffix("/").split("/")[1:]
    if not path.startswith("/") or re.search(r"[?#%;\\]", path) or {"", ".", ".."} & set(names):
        raise ValueError("write a plain path such as /repos/**, with no query, escape or dots for a folder")
    if any("**" in name and name != "**" for name in names):
        raise ValueError("** stands alone between slashes; * is any part of one name")


def _check_command(rule: str) -> None:
    if not rule.split() or rule.split()[0].startswith("-") or re.search(r"[*|;&'\"]", rule):
        raise ValueError("write a program, its subcommand, then flags, such as `git commit --no-verify`; no shell")


Command = Annotated[str, _check_command]
Methods = tuple[Annotated[str, _check_method], ...]
UrlPaths = tuple[Annotated[str, _check_url_path], ...]
Count = Annotated[int, _check_count]
Size = Annotated[str, parse_size]
Time = Annotated[str, parse_time]
Pattern = Annotated[str, check_pattern]
Patterns = tuple[Pattern, ...]
Variable = Annotated[str, check_variable]
VariablePattern = Annotated[str, lambda pattern: check_variable(pattern.replace("*", "_"))]
ExactPath = Annotated[str, check_exact_path]
HostPath = Annotated[str, _check_host_path]
Port = Annotated[int, _check_port]
