"""Modes, owners and times, which Landlock does not cover. We make these calls ourselves, in the workspace alone."""

import errno
import os
import struct
from functools import partial

from sandboxrun.fs import libc
from sandboxrun.sandbox.landlock.paths import pinned
from sandboxrun.sandbox.listener import AT_CWD, Call, Handler

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
# Where each call has its descriptor, its path, its first value and its flags.
_SHAPES: dict[str, tuple[int | None, int | None, int, int | None]] = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "fchmodat2": (0, 1, 2, 3),
    "chown": (None, 0, 1, None),
    "lchown": (None, 0, 1, None),
    "fchown": (0, None, 1, None),
    "fchownat": (0, 1, 2, 4),
    "utime": (None, 0, 1, None),
    "utimes": (None, 0, 1, None),
    "futimesat": (0, 1, 2, None),
    "utimensat": (0, 1, 2, 3),
}


def handlers(writable: tuple[str, ...]) -> dict[str, Handler]:
    return dict.fromkeys(_SHAPES, partial(_change, writable))


def _change(writable: tuple[str, ...], call: Call) -> int:
    folder_at, path_at, value_at, flags_at = _SHAPES[call.name]
    flags = _NO_FOLLOW if call.name == "lchown" else 0 if flags_at is None else call.number(flags_at)
    is_named = path_at is not None and call.arguments[path_at]
    path = call.text(call.arguments[path_at or 0]) if is_named else ""
    if is_named and not path and not flags & _EMPTY_PATH:
        return errno.ENOENT
    folder = AT_CWD if folder_at is None else call.number(folder_at)
    with pinned(call, folder, path, writable, follow=not flags & _NO_FOLLOW) as fd:
        if "chmod" in call.name:
            os.chmod(f"/proc/self/fd/{fd}", call.number(value_at) & 0o7777)
        elif "chown" in call.name:  # all is the command's already, and it can give nothing away
            is_own = call.number(value_at) in (-1, os.geteuid()) and call.number(value_at + 1) in (-1, os.getegid())
            return 0 if is_own else errno.EINVAL
        else:
            libc.call("utimensat", fd, b"", _times(call, call.arguments[value_at]), _EMPTY_PATH)
    return 0


def _times(call: Call, address: int) -> bytes | None:
    """As two timespecs."""
    if not address:
        return None
    if call.name == "utime":
        accessed, modified = struct.unpack("2q", call.read(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    accessed, part, modified, other_part = struct.unpack("4q", call.read(address, 32))
    scale = 1 if call.name == "utimensat" else 1000
    return struct.pack("4q", accessed, part * scale, modified, other_part * scale)
