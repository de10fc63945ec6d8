"""The standard streams that a command is given."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxrun.errors import UsageError
from sandboxrun.fs.copying import copy_content
from sandboxrun.linux.libc import closing_fd


@contextmanager
def safe_streams(streams: tuple[int, int, int], scratch: str) -> Iterator[tuple[int, int, int]]:
    """Yield the streams with a file on stdin replaced by a copy, as /proc/self/fd could reopen it for writing."""
    statuses = [os.fstat(fd) for fd in streams]
    if any(stat.S_ISDIR(status.st_mode) for status in statuses):
        raise UsageError("a standard stream is a folder, which would lead out of the sandbox", "redirect from a file")
    if not stat.S_ISREG(statuses[0].st_mode):
        yield streams
        return
    with closing_fd(os.open(f"{scratch}/stdin", os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)) as copy:
        position = os.lseek(streams[0], 0, os.SEEK_CUR)
        copy_content(streams[0], copy, statuses[0])
        os.lseek(copy, position, os.SEEK_SET)
        yield copy, streams[1], streams[2]
        os.lseek(streams[0], os.lseek(copy, 0, os.SEEK_CUR), os.SEEK_SET)  # a shell loop continues from there
