"""Checks on the values in a file, and on the lines that it gained and lost.

`forbid` finds a value in any spelling that some parser might accept, and `expect` only in one that all would.
"""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from sandboxrun.checks.reading import has_match, text_of
from sandboxrun.policy.items import Check
from sandboxrun.policy.text import encoding_of, nfc

_MISSING = sentinel("_MISSING")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "t"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "f"), False
)
_EXACT_LINES = 2000  # longer files get a quicker comparison, which may count more lines as changed


def forbidden(document: Any, rules: Mapping[str, Any]) -> Iterator[str]:
    if rules and not isinstance(document, dict | list | None):
        yield "it holds no keys"
    for key, banned in rules.items():
        found = [item for value in _find_loose(document, _names(key)) for item in _items(value)]
        if any(other.startswith(f"{key}.") for other in rules):  # it may be a section, which those rules judge
            found = [item for item in found if not isinstance(item, dict | None)]
        for value in _choices(banned):
            if any(_could_mean(item, value) for item in found):
                yield f"{key} may not be {_as_json(value)}, or anything that could be read so"


def unexpected(document: Any, rules: Mapping[str, Any]) -> Iterator[str]:
    for key, wanted in rules.items():
        found = [*_find_exact(document, key.split(".")), *_find_loose(document, _names(key))]
        if not all(any(_equals(item, value) for value in _choices(wanted)) for item in found):
            yield f"{key} must be {' or '.join(map(_as_json, _choices(wanted)))}"


def find_field(document: Any, key: str) -> str | None:
    """Return the least deeply nested scalar that has this dotted key, as text."""
    level = [document]
    while level:
        for value in _find_loose(level, _names(key)):
            if isinstance(value, str | int | float):
                return value if isinstance(value, str) else _as_json(value)
        level = [child for parent in level for child in _children(parent)]
    return None


def line_faults(check: Check, before: bytes | None, after: bytes | None) -> Iterator[str]:
    if after is None and check.removed_lines is None:
        yield "it may not be deleted, unless removed_lines permits that"
    if before and after and encoding_of(before) != encoding_of(after):
        yield "its encoding changed, and with it every line"
    old, new = _lines(before), _lines(after)
    removed, added = _difference(old, new)
    for verb, pattern, lines, numbers in (
        ("added", check.added_lines, new, added),
        ("removed", check.removed_lines, old, removed),
    ):
        if pattern is not None and (wrong := [n + 1 for n in numbers if not _matches(pattern, lines[n])]):
            more = f" (and {len(wrong) - 1} more)" if wrong[1:] else ""
            yield f"{verb} line {wrong[0]}{more} does not match {pattern}"


def _names(key: str) -> list[str]:
    return nfc(key).casefold().split(".")


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _choices(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _find_exact(value: Any, names: list[str]) -> Iterator[Any]:
    if not names:
        yield value
    elif names[0] == "*" and isinstance(value, dict | list):
        for child in _children(value):
            yield from _find_exact(child, names[1:])
    elif isinstance(value, dict) and names[0] in value:
        yield from _find_exact(value[names[0]], names[1:])
    else:
        yield _MISSING


def _find_loose(value: Any, names: list[str]) -> Iterator[Any]:
    """Yield the values at a key, ignoring case and how the key is split at its dots, and looking inside lists."""
    if not names:
        yield value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _find_loose(item, names[1:] if names[0] in ("*", str(index)) else names)
    elif isinstance(value, dict):
        for key, inner in value.items():
            parts = _names(key)
            if len(parts) <= len(names) and all(n in ("*", part) for n, part in zip(names, parts, strict=False)):
                yield from _find_loose(inner, names[len(parts) :])
            if names[0] == "*" and len(parts) > 1:
                yield from _find_loose(inner, names[1:])


def _items(value: Any) -> list[Any]:
    if isinstance(value, list):  # YAML reads a bare ~ as null, but in a list its author may have meant the home
        return [item for inner in value for item in ((None, "~") if inner is None else _items(inner))]
    return [value, *value.split(",")] if isinstance(value, str) and "," in value else [value]


def _could_mean(item: Any, banned: Any) -> bool:
    meaning = _meaning(item)
    if isinstance(banned, bool):  # to many readers an empty value is false, and an unknown word is true
        return not isinstance(meaning, int | float) or bool(meaning) == banned
    if banned in ("..", "~") and isinstance(item, str):  # each stands for every path that starts there
        return bool(_start_of(item) == banned)
    return bool(meaning == _meaning(banned))


def _start_of(path: str) -> str:
    """Return `~` for a path that starts in a home folder, and otherwise its first name once it is normalized."""
    path = path.strip()
    if re.match(r"~|\$HOME\b|\$\{HOME\b", path):
        return "~"
    return posixpath.normpath(re.sub(r"(?<![^/])\*\*+(?![^/])", ".", path)).partition("/")[0]  # ** may be no folder


def _equals(item: Any, wanted: Any) -> bool:
    return isinstance(item, bool) == isinstance(wanted, bool) and item in (wanted, _as_scalar(wanted))


def _as_scalar(value: Any) -> Any:
    """Turn a date from a policy into text, which is how a checked file's dates are read."""
    return value if isinstance(value, str | int | float | None) else str(value)


def _meaning(value: Any) -> Any:
    if not isinstance(text := _as_scalar(value), str):
        return value
    text = nfc(text).strip().casefold()
    if ("/" in text or "*" in text) and "://" not in text:
        return _as_path(text)
    try:
        return int(text, 0) if text.startswith(("0x", "0o", "0b")) else float(text)
    except ValueError:
        return _BOOLEANS.get(text, text)


def _as_path(text: str) -> str:
    """Normalize a path. Wildcards for all that a folder holds mean the folder, and wildcards alone mean `*`."""
    path = posixpath.normpath("/" + text.lstrip("/") if text.startswith("/") else text)
    names = path.split("/")
    while names and set(names[-1]) == {"*"}:
        names.pop()
    return ("/".join(names) or "/") if names else "*"


def _lines(data: bytes | None) -> list[str]:
    return text_of(data).removesuffix("\n").split("\n") if data else []


def _matches(pattern: str, line: str) -> bool:
    """Match a line both whole and in parts, since only some programs end a line at a lone CR or the like."""
    return all(has_match(pattern, part) for part in {line, *line.splitlines()})


def _difference(old: list[str], new: list[str]) -> tuple[list[int], list[int]]:
    start = _common_prefix(old, new)
    end = _common_prefix(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    removed: list[int] = []
    added: list[int] = []
    for tag, a, b, c, d in SequenceMatcher(None, old, new, autojunk=len(new) > _EXACT_LINES).get_opcodes():
        if tag != "equal":
            removed += range(start + a, start + b)
            added += range(start + c, start + d)
    return removed, added


def _common_prefix(old: list[str], new: list[str]) -> int:
    differing = (number for number, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))
