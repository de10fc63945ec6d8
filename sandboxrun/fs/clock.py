"""The filesystem's own time. The system clock runs ahead of it, so ctimes are compared with a file's."""

import os

_SECOND = 1_000_000_000


def stamp(folder: str) -> int:
    """A moment that every earlier change is at or before, and every later change after."""
    os.utime(folder)
    moment = os.stat(folder).st_ctime_ns
    while os.stat(folder).st_ctime_ns == moment and moment % _SECOND:
        os.utime(folder)
    return moment


def is_after(ctime_ns: int, moment: int) -> bool:
    """Errs towards yes on a filesystem that keeps only whole seconds."""
    return ctime_ns > moment or (ctime_ns % _SECOND == 0 and ctime_ns + 2 * _SECOND > moment)
