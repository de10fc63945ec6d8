"""Changes of modes, owners, times and sizes that Landlock may not cover. We make them in writable folders."""

import ctypes
import errno
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxrun.fs.paths import is_within
from sandboxrun.linux import libc
from sandboxrun.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW
from sandboxrun.linux.listener import Call

# For each call, the positions of these arguments: the descriptor, the path, the first new value and the flags.
CALLS: dict[str, tuple[int | None, int | None, int, int | None]] = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "fchmodat2": (0, 1, 2, 3),
    "chown": (None, 0, 1, None),
    "lchown": (None, 0, 1, None),
    "fchown": (0, None, 1, None),
    "fchownat": (0, 1, 2, 4),
    "truncate": (None, 0, 1, None),
    "utime": (None, 0, 1, None),
    "utimes": (None, 0, 1, None),
    "futimesat": (0, 1, 2, None),
    "utimensat": (0, 1, 2, 3),
}


def change(writable: tuple[str, ...], call: Call) -> int:
    folder_at, path_at, value_at, flags_at = CALLS[call.name]
    flags = 0 if flags_at is None else call.number(flags_at)
    follow = call.name != "lchown" and not flags & AT_SYMLINK_NOFOLLOW
    is_named = path_at is not None and call.arguments[path_at]
    path = call.text(call.arguments[path_at or 0]) if is_named else ""
    if is_named and not path and not flags & AT_EMPTY_PATH:
        return errno.ENOENT
    folder = AT_FDCWD if folder_at is None else call.number(folder_at)
    with open_writable(call, folder, path, writable, follow=follow) as fd:
        if "chmod" in call.name:
            os.chmod(f"/proc/self/fd/{fd}", call.number(value_at) & 0o7777)
        elif call.name == "truncate":
            os.truncate(f"/proc/self/fd/{fd}", ctypes.c_int64(call.arguments[value_at]).value)
        elif "chown" in call.name:  # the command already owns every file, and may not give one away
            uid, gid = call.number(value_at), call.number(value_at + 1)
            is_own = uid in (-1, os.geteuid()) and gid in (-1, os.getegid())
            return 0 if is_own else errno.EINVAL
        else:
            libc.call("utimensat", fd, b"", _times(call, call.arguments[value_at]), AT_EMPTY_PATH)
    return 0


@contextmanager
def open_writable(
    call: Call, folder: int, path: str, writable: tuple[str, ...], *, follow: bool = True
) -> Iterator[int]:
    """Yield an O_PATH descriptor for `path`, or for `folder` if it is empty. Raise if it is outside `writable`."""
    process = f"/proc/{call.pid}"
    base = f"{process}/cwd" if folder == AT_FDCWD else f"{process}/fd/{folder}"
    if path.startswith("/"):
        target = re.sub(r"^/(?:proc/(?:thread-)?self|dev(?=/fd/))(?=/)", process, path)
    else:
        target = f"{base}/{path}" if path else base
    fd = os.open(target, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))
    try:
        call.check_still_waiting()
        real = os.readlink(f"/proc/self/fd/{fd}")
        if not any(is_within(real, top) for top in writable):
            raise OSError(errno.EPERM, "outside the workspace")
        yield fd
    finally:
        os.close(fd)


def _times(call: Call, address: int) -> bytes | None:
    """Read the call's times as two timespecs, or return None if it asks for the current time."""
    if not address:
        return None
    if call.name == "utime":
        accessed, modified = struct.unpack("2q", call.read(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    accessed, part, modified, other_part = struct.unpack("4q", call.read(address, 32))
    scale = 1 if call.name == "utimensat" else 1000
    return struct.pack("4q", accessed, part * scale, modified, other_part * scale)
