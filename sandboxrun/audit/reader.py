"""Reading, verifying, searching and describing the records of the audit trail."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from sandboxrun.audit.chain import BLOCK, FIRST, HASH_FIELD_SIZE, head_at, line_start, records_end, trail_path
from sandboxrun.fs.durable import locked
from sandboxrun.store.sqlite_ledger import Ledger

type Record = dict[str, Any]
_MAX_ITEMS = 5
_MAX_WIDTH = 200
_PAGE_SIZE = 200


class Trail(Struct, frozen=True):
    """This machine's trail, limited to the records that were complete when it was opened."""

    file: BinaryIO
    end: int
    is_torn: bool = False

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield each line from `start` on, with the offset of its end."""
        self.file.seek(start)
        while start < self.end and (line := self.file.readline()):
            line = line if line.endswith(b"\n") else line + b"\n"
            start += len(line)
            yield start, line

    def lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line from last to first, with the offset of its start."""
        fd, end = self.file.fileno(), self.end
        while end:
            start = line_start(fd, max(end - BLOCK, 0))
            for line in reversed(os.pread(fd, end - start, start).removesuffix(b"\n").split(b"\n")):
                end = max(end - len(line) - 1, start)
                yield end, line
            end = start

    def bookmark(self, offset: int) -> tuple[int, str]:
        return offset, head_at(self.file.fileno(), offset)

    def resume(self, bookmark: tuple[int, str]) -> int:
        """Return the bookmark's offset, or 0 if the trail has been replaced since the bookmark was made."""
        return bookmark[0] if self.bookmark(bookmark[0]) == bookmark else 0


class SharedTrail:
    """A shared ledger's trail as it was when opened. An offset is the number of the record that ends there."""

    is_torn = False

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.end: int = ledger.read("SELECT coalesce(max(number), 0) FROM sandboxrun_records")[0][0]

    def _page(self, after: int, last: int, order: str) -> list[tuple[int, bytes]]:
        query = f"SELECT number, line FROM sandboxrun_records WHERE number > ? AND number <= ? ORDER BY number {order}"
        rows = self._ledger.read(f"{query} LIMIT {_PAGE_SIZE}", after, last)
        return [(number, f"{line}\n".encode()) for number, line in rows]

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        while page := self._page(start, self.end, "ASC"):
            yield from page
            start = page[-1][0]

    def lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        end = self.end
        while page := self._page(0, end, "DESC"):
            yield from ((number - 1, line) for number, line in page)
            end = page[-1][0] - 1

    def bookmark(self, offset: int) -> tuple[int, str]:
        rows = self._ledger.read("SELECT hash FROM sandboxrun_records WHERE number = ?", offset)
        return offset, rows[0][0] if rows else ""

    def resume(self, bookmark: tuple[int, str]) -> int:
        return bookmark[0] if self.bookmark(bookmark[0]) == bookmark else 0


type AnyTrail = Trail | SharedTrail


class Verification(Struct, frozen=True):
    ok: bool
    records: int  # how many records are intact, counted from the first
    head: str
    line: int | None = None
    problem: str | None = None


class Query(Struct, frozen=True, kw_only=True):
    """A filter for records. A record must match every part that is given."""

    fields: dict[str, str] = {}
    labels: dict[str, str] = {}
    run: str = ""  # a prefix of the run's id
    parent: str = ""  # a prefix of a parent run's id
    since: str = ""  # a time in the format of the records
    path: str = ""  # a file, or a folder above it

    def literals(self) -> list[bytes]:
        """Return texts that every matching line holds, so that a line without one of them need not be parsed."""
        texts = (*self.fields.values(), *self.labels.values(), self.run, self.parent, self.path)
        return [json.dumps(text)[1:-1].encode() for text in texts if text]

    def matches(self, record: Record) -> bool:
        return (
            str(record.get("time", "")) >= self.since
            and str(record.get("run") or "").startswith(self.run)
            and self.fields.items() <= record.items()
            and self.labels.items() <= _dict_at(record, "labels").items()
            and (not self.parent or any(str(run).startswith(self.parent) for run in _list_at(record, "parents")))
            and (not self.path or any(f"{path}/".startswith(f"{self.path}/") for path in _paths(record)))
        )


@contextmanager
def open_trail(state: str) -> Iterator[Trail]:
    path = trail_path(state)
    if not os.path.exists(path):
        with open(os.devnull, "rb") as file:
            yield Trail(file, 0)
        return
    with open(path, "rb", buffering=BLOCK) as file:
        fd = file.fileno()
        with locked(path):
            end, size = records_end(fd), os.fstat(fd).st_size
        lacks_newline = end > 0 and os.pread(fd, 1, end - 1) != b"\n"
        yield Trail(file, end + lacks_newline, end < size)


def parse(line: bytes) -> Record | None:
    """Return the line's record, or None if the line is damaged."""
    for decode in (msgspec.json.decode, json.loads):  # only the slower one reads names that are not UTF-8
        try:
            record = decode(line)
        except ValueError, RecursionError:
            continue
        return record if isinstance(record, dict) else None
    return None


def verify(trail: AnyTrail, known_head: str | None = None) -> Verification:
    """Check the chain of hashes. `known_head` is a hash that was kept elsewhere, which the chain must pass through."""
    head, count, wanted = FIRST.encode(), 0, known_head and known_head.encode()
    problem = None
    for _, line in trail.lines():
        body = line[:-HASH_FIELD_SIZE]
        digest = hashlib.sha256(body).hexdigest().encode()
        if line[-HASH_FIELD_SIZE:] != b',"hash":"%s"}\n' % digest:
            problem = "it was edited: its hash does not match its content"
        elif not body.endswith(b'"previous":"%s"' % head):
            problem = "it does not follow the line before it: records were removed, rewritten or reordered"
            if not count:
                problem = "it is not the first record: earlier ones were removed or moved"
        if problem:
            break
        head, count = digest, count + 1
        if digest == wanted:
            wanted = None
    if wanted and not problem:
        problem = f"no record has the hash {known_head}: the end was cut off, or the trail was rewritten"
    return Verification(not problem, count, head.decode(), count + 1 if problem else None, problem)


def describe(record: Record) -> list[str]:
    """Return a headline and lines of detail. They are short however large the record is."""
    who = _words(record, "user") + (f" (uid {record['uid']})" if "uid" in record else "")
    headline = f"{_words(record, 'time', 'event', 'run', 'outcome')}  {who.strip()}  {_words(record, 'repo')}"
    details = {
        "command": [" ".join(map(str, _list_at(_dict_at(record, "command"), "argv")))],
        "task": [_words(record, "task")],
        "label": [f"{key}={value}" for key, value in _dict_at(record, "labels").items()],
        "grant": [str(grant) for grant in _list_at(record, "grants")],
        "delegated by": [" < ".join(map(str, _list_at(record, "parents")))],
        "next step": [_words(record, "step") if record.get("step") != "finish" else ""],
        "created": [_words(creation, "id", "field") for creation in _dicts_at(record, "creations")],
        "change": [_words(change, "op", "path") for change in _dicts_at(record, "changes")],
        "finding": [_words(finding, "action", "rule", "path", "message") for finding in _dicts_at(record, "findings")],
        "error": [_words(_dict_at(record, "error"), "message")],
    }
    lines = [headline.rstrip()]
    for name, values in details.items():
        lines += [f"  {name}: {value}" for value in values[:_MAX_ITEMS] if value]
        if len(values) > _MAX_ITEMS:
            lines.append(f"  {name}: and {len(values) - _MAX_ITEMS:,} more")
    return [line if len(line) <= _MAX_WIDTH else line[: _MAX_WIDTH - 3] + "..." for line in lines]


def search(
    lines: Iterator[tuple[int, bytes]], query: Query, on_damage: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, bytes, Record]]:
    literals = query.literals()
    for offset, line in lines:
        if all(literal in line for literal in literals):
            if (record := parse(line)) is None:
                on_damage()
            elif query.matches(record):
                yield offset, line, record


def start_of_last(trail: AnyTrail, query: Query, count: int) -> int:
    """Return the offset at which the last `count` matches begin, reading no further back than that."""
    start = trail.end
    for _, (offset, _, _) in zip(range(count), search(trail.lines_backwards(), query), strict=False):
        start = offset
    return start


def _list_at(record: Record, key: str) -> list[Any]:
    value = record.get(key)
    return value if isinstance(value, list) else []


def _dicts_at(record: Record, key: str) -> list[Record]:
    return [item for item in _list_at(record, key) if isinstance(item, dict)]


def _dict_at(record: Record, key: str) -> Record:
    value = record.get(key)
    return value if isinstance(value, dict) else {}


def _words(record: Record, *keys: str) -> str:
    return "  ".join(str(record[key]) for key in keys if record.get(key) is not None)


def _paths(record: Record) -> list[str]:
    named = [entry.get("path") for key in ("changes", "findings") for entry in _dicts_at(record, key)]
    return [path for path in (*named, *_list_at(record, "touched"), *_list_at(record, "discarded")) if path]
