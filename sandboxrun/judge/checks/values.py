"""`forbid` takes a value in any spelling that a reader might accept; `expect` only in one that all would."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from sandboxrun.policy.text import composed

_MISSING = object()
_WORDS = dict.fromkeys(("true", "yes", "on", "y", "t"), True) | dict.fromkeys(("false", "no", "off", "n", "f"), False)


def forbidden(document: Any, rules: Mapping[str, Any]) -> Iterator[str]:
    if rules and not isinstance(document, dict | list | None):
        yield "it holds no keys"
    for key, banned in rules.items():
        found = [item for value in _spellings(document, _names(key)) for item in _items(value)]
        for value in _choices(banned):
            if any(_could_mean(item, value) for item in found):
                yield f"{key} may not be {_shown(value)}, or anything that could be read so"


def unexpected(document: Any, rules: Mapping[str, Any]) -> Iterator[str]:
    for key, wanted in rules.items():
        found = [*_exact(document, key.split(".")), *_spellings(document, _names(key))]
        if not all(any(_is(item, value) for value in _choices(wanted)) for item in found):
            yield f"{key} must be {' or '.join(map(_shown, _choices(wanted)))}"


def field(document: Any, key: str) -> str | None:
    """A scalar at the top, or else the shallowest nested one."""
    level = [document]
    while level:
        for value in _spellings(level, _names(key)):
            if isinstance(value, str | int | float):
                return value if isinstance(value, str) else _shown(value)
        level = [child for parent in level for child in _children(parent)]
    return None


def _names(key: str) -> list[str]:
    return composed(key).casefold().split(".")


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _choices(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _exact(value: Any, names: list[str]) -> Iterator[Any]:
    if not names:
        yield value
    elif names[0] == "*" and isinstance(value, dict | list):
        for child in _children(value):
            yield from _exact(child, names[1:])
    elif isinstance(value, dict) and names[0] in value:
        yield from _exact(value[names[0]], names[1:])
    else:
        yield _MISSING


def _spellings(value: Any, names: list[str]) -> Iterator[Any]:
    """Whatever the keys' case, however they are split at dots, and through lists."""
    if not names:
        yield value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _spellings(item, names[1:] if names[0] in ("*", str(index)) else names)
    elif isinstance(value, dict):
        for key, inner in value.items():
            parts = _names(key)
            if len(parts) <= len(names) and all(n in ("*", part) for n, part in zip(names, parts, strict=False)):
                yield from _spellings(inner, names[len(parts) :])
            if names[0] == "*" and len(parts) > 1:
                yield from _spellings(inner, names[1:])


def _items(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [item for inner in value for item in _items(inner)]
    return [value, *value.split(",")] if isinstance(value, str) and "," in value else [value]


def _could_mean(item: Any, banned: Any) -> bool:
    meaning = _meaning(item)
    if isinstance(banned, bool):  # to many readers an empty value is false, and an unknown word is true
        return not isinstance(meaning, int | float) or bool(meaning) == banned
    return bool(meaning == _meaning(banned))


def _is(item: Any, wanted: Any) -> bool:
    return isinstance(item, bool) == isinstance(wanted, bool) and item in (wanted, _as_typed(wanted))


def _as_typed(value: Any) -> Any:
    """A policy's date is text in a file."""
    return value if isinstance(value, str | int | float | None) else str(value)


def _meaning(value: Any) -> Any:
    if not isinstance(text := _as_typed(value), str):
        return value
    text = composed(text).strip().casefold()
    if "/" in text and "://" not in text:
        return posixpath.normpath("/" + text.lstrip("/") if text.startswith("/") else text)
    try:
        return int(text, 0) if text.startswith(("0x", "0o", "0b")) else float(text)
    except ValueError:
        return _WORDS.get(text, text)
