"""Reducing a stopped workspace to what is worth keeping."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.policy.builtin import is_git
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.listing import join

_MAX_REMEMBERED_BYTES = 1 << 28


def remember_base(repo: Tree, change: Change) -> Change:
    """With a digest of the repository's file, so that saving it again unchanged is no conflict days later."""
    before = change.before
    if change.stale or not before or before.kind != "file" or before.content or before.size > _MAX_REMEMBERED_BYTES:
        return change
    with suppress(OSError):
        digest, status = repo.digest(change.path), repo.stat(change.path)
        if status and (status.st_ino, status.st_ctime_ns) == (before.inode, before.ctime_ns):
            return replace(change, before=replace(before, content=digest))
    return change


def keep_only(files: Tree, changes: Iterable[Change], trash: str) -> None:
    """Move all else to `trash`, and make the rest durable: the overlay was mounted volatile."""
    kept = {change.path: change.kind for change in changes if change.after}
    folders = {"", *(folder for path in kept for folder in ancestors(path))}
    folders.update(path for path, kind in kept.items() if kind == "dir" and not is_git(path.rpartition("/")[2]))
    with Barrier() as barrier:
        for folder in sorted(folders):
            for name in files.names(folder):
                path = join(folder, name)
                if path in folders:
                    continue
                parent = files.folder(folder)
                mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
                if path not in kept:
                    if stat.S_ISDIR(mode):
                        os.chmod(name, 0o700, dir_fd=parent)  # moving a folder writes to it
                    os.rename(name, f"{trash}/{os.urandom(8).hex()}", src_dir_fd=parent)
                elif stat.S_ISREG(mode):
                    barrier.file(files, path)
            if kept:
                barrier.folder(files, folder)
