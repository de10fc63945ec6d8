"""The filesystem's own time. The system clock runs ahead of it, so a ctime is only compared with another ctime."""

import os
lazy import mmap

from sandboxrun import log
from sandboxrun.fs import nfs
from sandboxrun.fs.tree import opened

_SECOND = 1_000_000_000


def stamp(folder: str) -> int:
    """Return a time that is no earlier than any change so far, and earlier than any change to come."""
    os.utime(folder)
    moment = os.stat(folder).st_ctime_ns
    while os.stat(folder).st_ctime_ns == moment and moment % _SECOND:
        os.utime(folder)
    return moment


def stamp_for(repo: str, scratch: str) -> int:
    """Return the present time, such that no later change in either folder gets an earlier ctime.

    An NFS server has a clock of its own, so there the earlier of the two folders' clocks counts.
    """
    moment = stamp(scratch)
    if (nfs.holds(repo) or nfs.holds(scratch)) and os.stat(repo).st_dev != os.stat(scratch).st_dev:
        with log.best_effort("read the repository's clock"):  # it may be read-only
            return min(moment, stamp(repo))
    return moment


def is_after(ctime_ns: int, moment: int) -> bool:
    """Tell whether a ctime is later than the moment. Where times are in whole seconds, a near miss counts as later."""
    return ctime_ns > moment or (ctime_ns % _SECOND == 0 and ctime_ns + 2 * _SECOND > moment)


def notices_mapped_writes(folder: str) -> bool:
    """Tell whether a write through mmap changes a file's ctime on this filesystem. On tmpfs, it does not."""
    with opened(path := f"{folder}/.probe-{os.urandom(8).hex()}", os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
        os.unlink(path)
        os.write(fd, b"a")
        moment = stamp(folder)
        with log.best_effort("map a file"), mmap.mmap(fd, 1) as mapped:
            mapped[0] += 1
        return os.fstat(fd).st_ctime_ns > moment
