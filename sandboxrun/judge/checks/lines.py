"""Which lines a file gained and lost."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from sandboxrun.judge.checks.reading import has_match, text_of
from sandboxrun.policy.checks import Check
from sandboxrun.policy.text import encoding_of

_EXACT_LINES = 2000  # beyond this, a quicker comparison that may count more lines as changed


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


def _lines(data: bytes | None) -> list[str]:
    return text_of(data).removesuffix("\n").split("\n") if data else []


def _matches(pattern: str, line: str) -> bool:
    """A lone CR, and its like, ends a line for some readers only: both readings must pass."""
    return all(has_match(pattern, part) for part in {line, *line.splitlines()})


def _difference(old: list[str], new: list[str]) -> tuple[list[int], list[int]]:
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    removed: list[int] = []
    added: list[int] = []
    for tag, a, b, c, d in SequenceMatcher(None, old, new, autojunk=len(new) > _EXACT_LINES).get_opcodes():
        if tag != "equal":
            removed += range(start + a, start + b)
            added += range(start + c, start + d)
    return removed, added


def _shared(old: list[str], new: list[str]) -> int:
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
