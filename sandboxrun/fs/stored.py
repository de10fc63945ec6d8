"""Values as versioned JSON files. The standard library writes them, since msgspec refuses non-UTF-8 names."""

import json
from typing import TypeVar

import msgspec

from sandboxrun.errors import HostError
from sandboxrun.fs import durable

T = TypeVar("T")
VERSION = 1


def to_json(value: object, indent: int | None = None) -> str:
    separators = None if indent else (",", ":")
    return json.dumps(msgspec.to_builtins(value), indent=indent, separators=separators, check_circular=False)


def save(path: str, value: object, *, sync: bool = True) -> None:
    durable.replace(path, to_json({"version": VERSION, "value": value}).encode(), sync=sync)


def load(path: str, kind: type[T]) -> T:
    with open(path, "rb") as file:
        try:
            stored = json.load(file)
            if stored["version"] > VERSION:
                raise HostError(f"{path} was written by a later sandboxrun", "upgrade sandboxrun to read it")
            return msgspec.convert(stored["value"], kind)
        except (ValueError, KeyError, TypeError) as error:
            raise HostError(f"{path} is damaged: {error}", "restore it, or move its folder away") from error
