"""The audit trail's format. Each record is a JSON line that ends in a hash of itself and the record before it."""

import errno
import hashlib
import os
import time
from collections.abc import Mapping

from sandboxrun.errors import DiskFull, HostError
from sandboxrun.fs import durable, stored
from sandboxrun.fs.durable import locked
from sandboxrun.linux.libc import write_all

FIRST = "0" * 64
HASH_FIELD_SIZE = len(',"hash":""}\n') + 64
BLOCK = 1 << 16


def trail_path(state: str) -> str:
    return os.path.join(state, "audit.jsonl")


def append(state: str, record: Mapping[str, object]) -> str:
    """Append a record durably, and return its hash. Only the end of the trail is read, however long the trail is."""
    path = trail_path(state)
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        with open(fd, "rb", buffering=0), locked(path):  # the file object only closes the descriptor
            end = _repair_last_line(fd)
            line, head = hashed_line(record, head_at(fd, end), time.time())
            write_all(fd, line)
            os.fdatasync(fd)
            if not end:
                durable.sync_folder(state)
            return head
    except OSError as error:
        hint = "nothing lands without a record: make that file writable, or free some space"
        kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else HostError
        raise kind(f"cannot write the audit trail {path}: {error.strerror}", hint) from None


def hashed_line(record: Mapping[str, object], previous: str, now: float) -> tuple[bytes, str]:
    """Return the record's line and its hash. `previous` is the hash of the record before it."""
    stamp = {"version": 1, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))}
    body = stored.to_json({**stamp, **record, "previous": previous})[:-1].encode()
    head = hashlib.sha256(body).hexdigest()
    return b'%s,"hash":"%s"}\n' % (body, head.encode()), head


def head_at(fd: int, end: int) -> str:
    """Return the hash of the record that ends at this offset."""
    return os.pread(fd, 64, end - 67).decode(errors="replace") if end >= HASH_FIELD_SIZE else FIRST


def line_start(fd: int, end: int) -> int:
    """Return the offset just past the last newline before `end`."""
    while end:
        start = max(end - BLOCK, 0)
        if (newline := os.pread(fd, end - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0


def records_end(fd: int) -> int:
    """Return where the last record ends. Half a line left by a crash is no record, unless it lacks only its newline."""
    size = os.fstat(fd).st_size
    tail = os.pread(fd, HASH_FIELD_SIZE - 1, max(size - HASH_FIELD_SIZE + 1, 0))
    return size if tail.startswith(b',"hash":"') and tail.endswith(b'"}') else line_start(fd, size)


def _repair_last_line(fd: int) -> int:
    end = records_end(fd)
    if end < os.fstat(fd).st_size:
        os.ftruncate(fd, end)
    if end and os.pread(fd, 1, end - 1) != b"\n":
        end += os.write(fd, b"\n")
    return end
