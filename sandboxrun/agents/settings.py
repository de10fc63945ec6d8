"""Merging a profile's settings into an agent's JSON and TOML files."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def updated(path: str, present: bytes | None, wanted: dict[str, Any]) -> bytes:
    """The file with the wanted settings in it. One that cannot be read starts afresh."""
    load, dump = (_load_toml, _dump_toml) if path.endswith(".toml") else (json.loads, _dump_json)
    with suppress(ValueError, RecursionError):
        return dump(_merged(load((present or b"").decode()), wanted)).encode(errors="replace")
    return dump(wanted).encode(errors="replace")


def _merged(present: Any, wanted: Any) -> Any:
    if not (isinstance(present, dict) and isinstance(wanted, dict)):
        return wanted
    return present | {key: _merged(present.get(key), value) for key, value in wanted.items()}


def _dump_json(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2, default=str)


def _load_toml(text: str) -> Any:
    import tomllib

    return tomllib.loads(text)


def _dump_toml(settings: dict[str, Any]) -> str:
    return "".join(_toml_lines(settings, ()))


def _toml_lines(table: dict[str, Any], names: tuple[str, ...]) -> Iterator[str]:
    if names:
        yield f"[{'.'.join(map(_toml, names))}]\n"
    for key, value in sorted(table.items(), key=lambda item: isinstance(item[1], dict)):
        if isinstance(value, dict):
            yield from _toml_lines(value, (*names, key))
        else:
            yield f"{_toml(key)} = {_toml(value)}\n"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
