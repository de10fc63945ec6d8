"""The same piped input for each attempt at a command."""

import os
import select
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxrun.fs.durable import write_all

_BLOCK = select.PIPE_BUF  # a write of this size to a ready pipe never blocks


class Replay:
    """Reads on demand and records what it read, so that a source that stays open stalls nothing."""

    def __init__(self, source: int, spool: int) -> None:
        self._source, self._spool = source, spool
        mode = os.fstat(source).st_mode
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._start = os.lseek(source, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None

    @contextmanager
    def from_the_start(self) -> Iterator[int]:
        if not self._is_stream:
            if self._start is not None:
                os.lseek(self._source, self._start, os.SEEK_SET)
            yield self._source
            return
        (reader, writer), stop = os.pipe(), os.eventfd(0)
        thread = threading.Thread(target=self._feed, args=(writer, stop), daemon=True)
        thread.start()
        try:
            yield reader
        finally:
            os.eventfd_write(stop, 1)
            thread.join()
            os.close(reader)
            os.close(stop)

    def _feed(self, writer: int, stop: int) -> None:
        position = 0
        with suppress(OSError), open(writer, "wb", buffering=0) as pipe:
            while _is_ready(writer, select.POLLOUT, stop):
                if block := os.pread(self._spool, _BLOCK, position):
                    position += pipe.write(block)
                elif _is_ready(self._source, select.POLLIN, stop) and (fresh := os.read(self._source, 1 << 16)):
                    write_all(self._spool, fresh)
                else:
                    return


def _is_ready(fd: int, event: int, stop: int) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    poller.register(stop, select.POLLIN)
    return stop not in dict(poller.poll())
