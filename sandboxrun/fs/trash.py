"""Deleting a tree without making the caller wait for a large one."""

import fcntl
import os
from itertools import accumulate

from sandboxrun import log
from sandboxrun.fs.tree import FOLDER, opened, remove, statuses_below
from sandboxrun.linux.process import detach

_PREFIX = "trash-"
_FEW_ENTRIES = 400
_BYTES_PER_ENTRY = 1 << 13  # freeing this much takes about as long as one unlink
_DELETE = 'rm -rf "$1" || { find "$1" -type d ! -perm -700 -exec chmod 700 {} ";"; rm -rf "$1"; }'  # follows no link


def delete_tree(folder: str, holder: str) -> None:
    """Delete a folder. A large one is moved into `holder`, on the same filesystem, and deleted in the background."""
    if _is_large(folder):
        delete_later(move_to_trash(folder, holder))
    else:
        remove(folder)


def move_to_trash(folder: str, holder: str) -> str:
    os.rename(folder, trash := f"{holder}/{_PREFIX}{os.urandom(8).hex()}")
    return trash


def trash_in(holder: str) -> list[str]:
    return [f"{holder}/{name}" for name in os.listdir(holder) if name.startswith(_PREFIX)]


def delete_later(trash: str) -> None:
    """Start a detached process that locks the folder and deletes it. If that fails, a later sweep tries again."""
    with log.best_effort(f"start to delete {trash}"), opened(trash, FOLDER) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        detach(["/bin/sh", "-c", _DELETE, "sh", os.path.abspath(trash)], {"PATH": os.defpath}, held=[fd])


def _is_large(top: str) -> bool:
    costs = (1 + status.st_size // _BYTES_PER_ENTRY for status in statuses_below(top))
    return any(total > _FEW_ENTRIES for total in accumulate(costs))
