"""Deleting a tree without making the caller wait for a large one."""

import fcntl
import os
from contextlib import suppress

from sandboxrun.fs.tree import FOLDER, remove
from sandboxrun.linux.process import detach

_PREFIX = "trash-"
_FEW_ENTRIES = 400
_BYTES_AN_ENTRY = 1 << 13  # freeing this much takes about as long as one unlink
_DELETE = 'rm -rf "$1" || { find "$1" -type d ! -perm -700 -exec chmod 700 {} ";"; rm -rf "$1"; }'  # follows no link


def delete_tree(folder: str, holder: str) -> None:
    """The folder is gone on return. A large one moves into `holder`, on the same filesystem, to be deleted there."""
    if not _is_large(folder):
        remove(folder)
        return
    trash = f"{holder}/{_PREFIX}{os.urandom(8).hex()}"
    os.rename(folder, trash)
    delete_later(trash)


def trash_in(holder: str) -> list[str]:
    return [f"{holder}/{name}" for name in os.listdir(holder) if name.startswith(_PREFIX)]


def delete_later(trash: str) -> None:
    """By a detached process, which holds a lock on `trash` alone. If it cannot start, the trash stays for later."""
    with suppress(OSError):
        fd = os.open(trash, FOLDER)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            detach(["/bin/sh", "-c", _DELETE, "sh", os.path.abspath(trash)], {"PATH": os.defpath}, held=[fd])
        finally:
            os.close(fd)


def _is_large(top: str) -> bool:
    count, pending = 0, [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                count += 1 + entry.stat(follow_symlinks=False).st_size // _BYTES_AN_ENTRY
                if count > _FEW_ENTRIES:
                    return True
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return False
