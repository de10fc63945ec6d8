"""Reading and verifying the audit trail, a line at a time. Writers are never kept waiting."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

import msgspec
from msgspec import Struct

from sandboxrun.fs.lock import locked
from sandboxrun.store.audit import BLOCK, FIRST, SEAL, head_at, line_start, records_end, trail_path

Record = dict[str, Any]


class Chain(Protocol):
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


def verify(trail: Chain, known_head: str | None = None) -> Verification:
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
