"""The filesystem's own time. The system clock runs ahead of it, so a ctime is only compared with another ctime."""

import os

_SECOND = 1_000_000_000


def stamp(folder: str) -> int:
    """Return a time that is no earlier than any change so far, and earlier than any change to come."""
    os.utime(folder)
    moment = os.stat(folder).st_ctime_ns
    while os.stat(folder).st_ctime_ns == moment and moment % _SECOND:
        os.utime(folder)
    return moment


def is_after(ctime_ns: int, moment: int) -> bool:
    """Tell whether a ctime is later than the moment. Where times are in whole seconds, a near miss counts as later."""
    return ctime_ns > moment or (ctime_ns % _SECOND == 0 and ctime_ns + 2 * _SECOND > moment)
