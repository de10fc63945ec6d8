"""The audit trail: one JSON line a record, each ending in a hash that covers the record before it."""

import hashlib
import os
import time
from collections.abc import Mapping

from sandboxrun.errors import HostError
from sandboxrun.fs import durable, stored
from sandboxrun.fs.durable import locked
from sandboxrun.linux.libc import write_all

FIRST = "0" * 64
SEAL = len(',"hash":""}\n') + 64
BLOCK = 1 << 16


def trail_path(state: str) -> str:
    return os.path.join(state, "audit.jsonl")


def append(state: str, record: Mapping[str, object]) -> str:
    """Durably. Returns the chain's new head. Only the trail's end is read, however long it is."""
    path = trail_path(state)
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            with locked(path):
                return _append(fd, state, record)
        finally:
            os.close(fd)
    except OSError as error:
        hint = "nothing lands without a record: make that file writable, or free some space"
        raise HostError(f"cannot write the audit trail {path}: {error.strerror}", hint) from None


def _append(fd: int, state: str, record: Mapping[str, object]) -> str:
    end = _mend_last_line(fd)
    line, head = sealed(record, head_at(fd, end), time.time())
    write_all(fd, line)
    os.fdatasync(fd)
    if not end:
        durable.sync_folder(state)
    return head


def sealed(record: Mapping[str, object], previous: str, now: float) -> tuple[bytes, str]:
    """The record's line, and its hash."""
    stamp = {"version": 1, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))}
    body = stored.to_json({**stamp, **record, "previous": previous})[:-1].encode()
    head = hashlib.sha256(body).hexdigest()
    return b'%s,"hash":"%s"}\n' % (body, head.encode()), head


def head_at(fd: int, end: int) -> str:
    """The hash of the record that ends there."""
    return os.pread(fd, 64, end - 67).decode(errors="replace") if end >= SEAL else FIRST


def line_start(fd: int, end: int) -> int:
    """Just past the last newline before `end`."""
    while end:
        start = max(end - BLOCK, 0)
        if (newline := os.pread(fd, end - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0


def records_end(fd: int) -> int:
    """A crash can leave half a line, which never counted as a record. One that lacks only its newline does count."""
    size = os.fstat(fd).st_size
    seal = os.pread(fd, SEAL - 1, max(size - SEAL + 1, 0))
    return size if seal.startswith(b',"hash":"') and seal.endswith(b'"}') else line_start(fd, size)


def _mend_last_line(fd: int) -> int:
    end = records_end(fd)
    if end < os.fstat(fd).st_size:
        os.ftruncate(fd, end)
    if end and os.pread(fd, 1, end - 1) != b"\n":
        end += os.write(fd, b"\n")
    return end
