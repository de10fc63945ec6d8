"""Recognise a file after it was renamed, which changes its ctime."""

import os
import stat
from collections.abc import Iterator

from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree

Stamp = tuple[int, int, int, int]  # inode, type and mode, size, mtime
Stamps = dict[str, Stamp]  # a whole subtree, parents first: "" is its top, "/a/b" lies inside
Restored = dict[str, tuple[int, Stamp]]  # files that we put back: the ctime that each had, and its stamp now


def stamp(status: os.stat_result) -> Stamp:
    """Blind to the permissions that a transaction lends itself."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, stat.S_IFDIR, 0, 0
    return status.st_ino, status.st_mode | stat.S_IRUSR, status.st_size, status.st_mtime_ns


def is_folder(mark: Stamp) -> bool:
    return mark[1] == stat.S_IFDIR


def walk(tree: Tree, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Everything at and below `top`, parents first, keyed as Stamps are."""
    pending = [""]
    while pending:
        member = pending.pop()
        if status := tree.stat(top + member):
            yield member, status
            if stat.S_ISDIR(status.st_mode):
                pending.extend(f"{member}/{name}" for name in tree.names(top + member))


def survey(tree: Tree, top: str) -> Stamps:
    return {member: stamp(status) for member, status in walk(tree, top)}


def differences(top: str, found: Stamps, expected: Stamps) -> list[str]:
    if found == expected:
        return []
    return sorted(top + member for member in found | expected if found.get(member) != expected.get(member))


def restored(run: str) -> Restored:
    try:
        return stored.load(f"{run}/restored.json", Restored)
    except FileNotFoundError:
        return {}


def note_restored(run: str, files: Restored) -> None:
    """Without this note, our own renames would look like someone's edits when the run is applied again."""
    if files:
        stored.save(f"{run}/restored.json", restored(run) | files)
