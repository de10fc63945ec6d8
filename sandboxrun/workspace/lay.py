"""Laying one run's changes into another workspace, before its command starts."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from sandboxrun.fs.content import copy_file
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, Entry


def lay_changes(view: int, files: str, changes: Sequence[Change]) -> None:
    """`changes` are in tree order, with their content under `files`. `view` is open on the new workspace."""
    with Tree(f"/proc/self/fd/{view}") as target, Tree(files) as source:
        modes: dict[str, int] = {}  # folders stay open to us until the end
        for change in changes:
            folder, name = change.path.rpartition("/")[::2]
            if change.after is None and target.stat(change.path) is None:
                continue
            parent = target.folder(folder, create=True)
            if folder not in modes and (mode := stat.S_IMODE(os.fstat(parent).st_mode)) & 0o700 != 0o700:
                modes[folder] = mode
                os.fchmod(parent, 0o700)
            present = target.stat(change.path)
            if not (change.after and change.after.kind == "dir" and present and stat.S_ISDIR(present.st_mode)):
                remove(name, parent)
            if change.after:
                _make(source, change.path, change.after, parent, name)
                modes |= {change.path: change.after.mode} if change.after.kind == "dir" else {}
        for folder in sorted(modes, reverse=True):
            os.fchmod(target.folder(folder), modes[folder])


def _make(source: Tree, path: str, entry: Entry, parent: int, name: str) -> None:
    if entry.kind == "dir":
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
    elif entry.kind == "symlink":
        os.symlink(entry.content, name, dir_fd=parent)
    elif entry.kind == "file":
        copy_file(source.at(path), (parent, name), entry.mode)
        os.utime(name, dir_fd=parent)  # so that no build tool takes an old result for this file's
