"""Copying a file's bytes as cheaply as the filesystem allows."""

import errno
import fcntl
import os
import stat

from sandboxrun.fs.tree import NEW_FILE, opened
from sandboxrun.linux.libc import closing_fd

type FileAt = tuple[int | None, str]  # a folder's descriptor, and a name in that folder
_FICLONE = 0x40049409
_MIN_REFLINK_BYTES = 1 << 15


def copy_content(reader: int, writer: int, status: os.stat_result) -> None:
    """Fill an empty file by a reflink where possible. Otherwise copy only the data, so that holes stay holes."""
    if status.st_size < _MIN_REFLINK_BYTES:
        copy_range(reader, writer, 0, status.st_size)
        return
    try:
        fcntl.ioctl(writer, _FICLONE, reader)
    except OSError:  # most filesystems have no reflinks
        _copy_sparse(reader, writer, status.st_size)


def copy_range(reader: int, writer: int, start: int, end: int) -> None:
    while start < end and (sent := os.sendfile(writer, reader, start, end - start)):
        start += sent


def copy_file(source: FileAt, target: FileAt, mode: int | None = None, umask: int = 0o777) -> bool:
    """Copy a file to a new name, or return False if it is not a regular file. Passing the umask can save a chmod."""
    with opened(source[1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, source[0]) as reader:
        status = os.fstat(reader)
        if not stat.S_ISREG(status.st_mode):
            return False
        mode = status.st_mode & 0o777 if mode is None else mode
        with closing_fd(os.open(target[1], NEW_FILE, mode, dir_fd=target[0])) as writer:
            copy_content(reader, writer, status)
            if mode & umask:
                os.fchmod(writer, mode)
            os.utime(writer, ns=(status.st_atime_ns, status.st_mtime_ns))  # build tools compare mtimes
    return True


def _copy_sparse(reader: int, writer: int, size: int) -> None:
    end = 0
    while end < size:
        try:
            start = os.lseek(reader, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:  # only a hole is left
                raise
            break
        end = os.lseek(reader, start, os.SEEK_HOLE)
        os.lseek(writer, start, os.SEEK_SET)
        copy_range(reader, writer, start, end)
    os.ftruncate(writer, size)
