"""Values as versioned JSON files."""

from contextlib import suppress
from typing import Any
lazy import json

import msgspec

from sandboxrun.errors import Damaged, HostError
from sandboxrun.fs import durable

VERSION = 1


def encode(value: object) -> bytes:
    """Encode a value as ASCII JSON, which is safe to print and keeps file names that are not UTF-8."""
    with suppress(UnicodeEncodeError):  # msgspec is ten times faster than json, but cannot escape to ASCII
        if (data := msgspec.json.encode(value)).isascii() and b"\x7f" not in data:
            return data
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), check_circular=False).encode()


def to_json(value: object, indent: int | None = None) -> str:
    if indent is None:
        return encode(value).decode()
    return json.dumps(msgspec.to_builtins(value), indent=indent)


def save(path: str, value: object, *, sync: bool = True) -> None:
    durable.replace(path, encode({"version": VERSION, "value": value}), sync=sync)


def load[T](path: str, kind: type[T]) -> T:
    with open(path, "rb") as file:
        try:
            stored = _decode(file.read())
            if stored["version"] > VERSION:
                raise HostError(f"{path} was written by a later sandboxrun", "upgrade sandboxrun to read it")
            return msgspec.convert(stored["value"], kind)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged: {error}", "restore it, or move its folder away") from error


def _decode(data: bytes) -> Any:
    if b"\\ud" not in data:  # msgspec refuses the escape that stands for a byte that is not UTF-8
        return msgspec.json.decode(data)
    return json.loads(data)
