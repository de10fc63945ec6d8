"""Pinning down what a call names, so that the thing that is checked is the thing that is changed."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.listener import AT_CWD, Call


@contextmanager
def pinned(call: Call, folder: int, path: str, writable: tuple[str, ...], *, follow: bool = True) -> Iterator[int]:
    """An O_PATH descriptor for something that lies where the command may write. No `path` means `folder` itself."""
    process = f"/proc/{call.pid}"
    base = f"{process}/cwd" if folder == AT_CWD else f"{process}/fd/{folder}"
    whole = (
        re.sub(r"^/(?:proc/(?:thread-)?self|dev(?=/fd/))(?=/)", process, path) if path[:1] == "/" else f"{base}/{path}"
    )
    fd = os.open(whole if path else base, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))
    try:
        real = os.readlink(f"/proc/self/fd/{fd}")
        if not any(is_within(real, top) for top in writable):
            raise OSError(errno.EPERM, "outside the workspace")
        yield fd
    finally:
        os.close(fd)
