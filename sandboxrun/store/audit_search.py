"""Choosing records from the audit trail."""

import json
from collections.abc import Callable, Iterator

from msgspec import Struct

from sandboxrun.store.audit_reader import Chain, Record, parse
from sandboxrun.store.audit_text import entries, items, mapping


class Query(Struct, frozen=True, kw_only=True):
    """Every part that is given must hold."""

    fields: dict[str, str] = {}
    labels: dict[str, str] = {}
    run: str = ""  # a prefix
    parent: str = ""  # a prefix
    since: str = ""  # as the records write it
    path: str = ""  # a file, or a folder above it

    def needles(self) -> list[bytes]:
        """A line that lacks one of these need not be parsed."""
        texts = (*self.fields.values(), *self.labels.values(), self.run, self.parent, self.path)
        return [json.dumps(text)[1:-1].encode() for text in texts if text]

    def matches(self, record: Record) -> bool:
        return (
            str(record.get("time", "")) >= self.since
            and str(record.get("run") or "").startswith(self.run)
            and self.fields.items() <= record.items()
            and self.labels.items() <= mapping(record, "labels").items()
            and (not self.parent or any(str(run).startswith(self.parent) for run in items(record, "parents")))
            and (not self.path or any(f"{path}/".startswith(f"{self.path}/") for path in _paths(record)))
        )


def _paths(record: Record) -> list[str]:
    named = [entry.get("path") for key in ("changes", "findings") for entry in entries(record, key)]
    return [path for path in (*named, *items(record, "touched"), *items(record, "discarded")) if path]


def search(
    lines: Iterator[tuple[int, bytes]], query: Query, on_damage: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, bytes, Record]]:
    needles = query.needles()
    for offset, line in lines:
        if all(needle in line for needle in needles):
            if (record := parse(line)) is None:
                on_damage()
            elif query.matches(record):
                yield offset, line, record


def start_of_last(trail: Chain, query: Query, count: int) -> int:
    """Where the last `count` matches begin. Reads no further back than that."""
    start = trail.end
    for _, (offset, _, _) in zip(range(count), search(trail.lines_backwards(), query), strict=False):
        start = offset
    return start
