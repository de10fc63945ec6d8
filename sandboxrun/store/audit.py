"""The audit trail: one JSON line a record, each ending in a hash that covers the record before it."""

import hashlib
import os
import time
from collections.abc import Mapping

from sandboxrun.errors import HostError
from sandboxrun.fs import durable, stored
from sandboxrun.fs.lock import locked

FIRST = "0" * 64
_SEAL = len(',"hash":""}\n') + 64
_BLOCK = 1 << 16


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
    end = _drop_torn_line(fd)
    previous = os.pread(fd, 64, end - 67).decode(errors="replace") if end >= _SEAL else FIRST
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    body = stored.to_json({"version": 1, "time": moment, **record, "previous": previous})[:-1].encode()
    head = hashlib.sha256(body).hexdigest()
    durable.write_all(fd, b'%s,"hash":"%s"}\n' % (body, head.encode()))
    os.fdatasync(fd)
    if not end:
        durable.sync_folder(state)
    return head


def _drop_torn_line(fd: int) -> int:
    """A crash can leave half a line, which never counted as a record. Returns the size without it."""
    size = end = os.fstat(fd).st_size
    while end and (newline := os.pread(fd, min(end, _BLOCK), max(end - _BLOCK, 0)).rfind(b"\n")) < 0:
        end = max(end - _BLOCK, 0)
    end = max(end - _BLOCK, 0) + newline + 1 if end else 0
    if end < size:
        os.ftruncate(fd, end)
    return end
