"""The kernel's inotify interface, read without a thread so that no event is pending when the reader stops."""

import os
import struct
from collections.abc import Iterator

from msgspec import Struct

from sandboxrun.linux import libc

IN_MODIFY, IN_ATTRIB, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
IN_Q_OVERFLOW, IN_ISDIR = 0x4000, 0x40000000
IN_ONLYDIR, IN_DONT_FOLLOW, IN_EXCL_UNLINK = 0x1000000, 0x2000000, 0x4000000
_HEADER, _BUFFER_SIZE = struct.Struct("iIII"), 1 << 16


class Event(Struct, frozen=True, gc=False):
    watch: int
    mask: int
    cookie: int  # the same for the two halves of a rename
    name: str


class Inotify:
    def __init__(self) -> None:
        self.fd = libc.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)

    def add_watch(self, path: str, mask: int) -> int:
        return libc.call("inotify_add_watch", self.fd, os.fsencode(path), mask)

    def remove_watch(self, watch: int) -> None:
        libc.call("inotify_rm_watch", self.fd, watch)

    def pending(self) -> Iterator[Event]:
        while True:
            try:
                data, end = os.read(self.fd, _BUFFER_SIZE), 0
            except BlockingIOError:
                return
            while end < len(data):
                watch, mask, cookie, length = _HEADER.unpack_from(data, end)
                start, end = end + _HEADER.size, end + _HEADER.size + length
                yield Event(watch, mask, cookie, os.fsdecode(data[start:end].rstrip(b"\0")))
            if len(data) < _BUFFER_SIZE // 2:  # any further event would have fitted
                return

    def close(self) -> None:
        os.close(self.fd)
