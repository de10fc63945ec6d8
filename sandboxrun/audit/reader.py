"""Reading, verifying, searching and describing the records of the audit trail."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

import msgspec
from msgspec import Struct

from sandboxrun.audit.chain import BLOCK, FIRST, SEAL, head_at, line_start, records_end, trail_path
from sandboxrun.fs.durable import locked
from sandboxrun.store.sqlite_ledger import Ledger

Record = dict[str, Any]
_ITEMS = 5
_WIDTH = 200
_PAGE = 200


class Records(Protocol):
    """This machine's trail, or the one in a shared ledger."""

    @property
    def end(self) -> int: ...
    @property
    def is_torn(self) -> bool: ...
    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]: ...
    def lines_backwards(self) -> Iterator[tuple[int, bytes]]: ...
    def bookmark(self, offset: int) -> tuple[int, str]: ...
    def resume(self, bookmark: tuple[int, str]) -> int: ...


class Trail(Struct, frozen=True):
    """The records that were whole when it was opened."""

    file: BinaryIO
    end: int
    is_torn: bool = False

    def lines(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each with the offset of its end."""
        self.file.seek(start)
        while start < self.end and (line := self.file.readline()):
            line = line if line.endswith(b"\n") else line + b"\n"
            start += len(line)
            yield start, line

    def lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        """Each with the offset of its start."""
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
        """From the top, if the trail was replaced since."""
        return bookmark[0] if self.bookmark(bookmark[0]) == bookmark else 0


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
    """None for a damaged line."""
    for decode in (msgspec.json.decode, json.loads):  # only the slower one reads names that are not UTF-8
        try:
            record = decode(line)
        except (ValueError, RecursionError):
            continue
        return record if isinstance(record, dict) else None
    return None


class Verification(Struct, frozen=True):
    ok: bool
    records: int  # how many are sound, from the top
    head: str
    line: int | None = None
    problem: str | None = None


def verify(trail: Records, known_head: str | None = None) -> Verification:
    """`known_head` is a hash kept elsewhere, which the chain must pass through."""
    head, count, wanted = FIRST.encode(), 0, known_head and known_head.encode()
    for _, line in trail.lines():
        body = line[:-SEAL]
        digest = hashlib.sha256(body).hexdigest().encode()
        if line[-SEAL:] != b',"hash":"%s"}\n' % digest:
            problem = "it was edited: its hash does not match its content"
        elif not body.endswith(b'"previous":"%s"' % head):
            problem = "it does not follow the line before it: records were removed, rewritten or reordered"
            problem = problem if count else "it is not the first record: earlier ones were removed or moved"
        else:
            head, count, wanted = digest, count + 1, None if digest == wanted else wanted
            continue
        return Verification(False, count, head.decode(), count + 1, problem)
    if wanted:
        problem = f"no record has the hash {known_head}: the end was cut off, or the trail was rewritten"
        return Verification(False, count, head.decode(), count + 1, problem)
    return Verification(True, count, head.decode())


def items(record: Record, key: str) -> list[Any]:
    value = record.get(key)
    return value if isinstance(value, list) else []


def entries(record: Record, key: str) -> list[Record]:
    return [item for item in items(record, key) if isinstance(item, dict)]


def mapping(record: Record, key: str) -> Record:
    value = record.get(key)
    return value if isinstance(value, dict) else {}


def describe(record: Record) -> list[str]:
    """A headline, then details. Short however large the record is."""
    who = _words(record, "user") + (f" (uid {record['uid']})" if "uid" in record else "")
    headline = f"{_words(record, 'time', 'event', 'run', 'outcome')}  {who.strip()}  {_words(record, 'repo')}"
    details = {
        "command": [" ".join(map(str, items(mapping(record, "command"), "argv")))],
        "task": [_words(record, "task")],
        "label": [f"{key}={value}" for key, value in mapping(record, "labels").items()],
        "delegated by": [" < ".join(map(str, items(record, "parents")))],
        "next step": [_words(record, "step") if record.get("step") != "finish" else ""],
        "created": [_words(creation, "id", "field") for creation in entries(record, "creations")],
        "change": [_words(change, "op", "path") for change in entries(record, "changes")],
        "finding": [_words(finding, "action", "rule", "path", "message") for finding in entries(record, "findings")],
        "error": [_words(mapping(record, "error"), "message")],
    }
    lines = [headline.rstrip()]
    for name, values in details.items():
        lines += [f"  {name}: {value}" for value in values[:_ITEMS] if value]
        if len(values) > _ITEMS:
            lines.append(f"  {name}: and {len(values) - _ITEMS:,} more")
    return [line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..." for line in lines]


def _words(record: Record, *keys: str) -> str:
    return "  ".join(str(record[key]) for key in keys if record.get(key) is not None)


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


def start_of_last(trail: Records, query: Query, count: int) -> int:
    """Where the last `count` matches begin. Reads no further back than that."""
    start = trail.end
    for _, (offset, _, _) in zip(range(count), search(trail.lines_backwards(), query), strict=False):
        start = offset
    return start


class SharedTrail:
    """The records that were there when it was opened. An offset is the number of the record that ends there."""

    is_torn = False

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.end: int = ledger.read("SELECT coalesce(max(number), 0) FROM sandboxrun_records")[0][0]

    def _page(self, after: int, last: int, order: str) -> list[tuple[int, bytes]]:
        query = f"SELECT number, line FROM sandboxrun_records WHERE number > ? AND number <= ? ORDER BY number {order}"
        rows = self._ledger.read(f"{query} LIMIT {_PAGE}", after, last)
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
