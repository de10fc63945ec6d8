"""A tree as it is before some changes or after them, and applying changes to a new workspace."""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import ancestors, name_of, parent_of
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, Entry, entry_of
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.files import kind_of
from sandboxrun.workspace.placeholders import write_masked


class Patch(Struct, frozen=True):
    """Changes in tree order, and the folder that holds their new content, each file at its own path."""

    changes: Sequence[Change]
    files: str


class TreeState(Protocol):
    """A read-only tree. The paths given to its methods must not lead through a link."""

    root: str

    def lookup(self, path: str) -> Entry | None: ...

    def names(self, folder: str) -> Iterable[str]:
        """List a folder. This may include names for which `lookup` finds nothing."""

    def content_of(self, path: str) -> tuple[Tree, str]:
        """Return the tree and the path in it at which a file's bytes can be read."""


class WorkingTree:
    """The repository's files on the host. What we may not read counts as absent, as it does for the command."""

    def __init__(self, repo: Tree) -> None:
        self.root, self._repo = repo.root, repo
        self._entries: dict[str, Entry | None] = {}

    def lookup(self, path: str) -> Entry | None:
        if path not in self._entries:
            try:
                self._entries[path] = entry_at(self._repo, path)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                    raise
        return self._entries.get(path)

    def names(self, folder: str) -> Iterable[str]:
        with suppress(PermissionError):
            return self._repo.names(folder)
        return ()

    def content_of(self, path: str) -> tuple[Tree, str]:
        return self._repo, path


class ChangedTree:
    """Another tree as it would be with some changes, whose new content is in `files`."""

    def __init__(self, before: TreeState, files: Tree, changes: Sequence[Change]) -> None:
        self.root, self._before, self._files = before.root, before, files
        self._after = {change.path: change.after for change in changes}
        for parent in {parent_of(change.path) for change in changes if change.after} - {""}:
            for folder in (parent, *ancestors(parent)):  # a commit's changes do not list its folders
                self._after[folder] = self._after.get(folder) or Entry("dir", 0o755)
        self._names = defaultdict[str, set[str]](set)
        for path in self._after:
            self._names[parent_of(path)].add(name_of(path))

    def lookup(self, path: str) -> Entry | None:
        return self._after[path] if path in self._after else self._before.lookup(path)

    def names(self, folder: str) -> Iterable[str]:
        return self._names[folder].union(self._before.names(folder))

    def content_of(self, path: str) -> tuple[Tree, str]:
        return (self._files, path) if path in self._after else self._before.content_of(path)


def entry_at(tree: Tree, path: str) -> Entry | None:
    status = tree.stat(path)
    return status and entry_of(status, tree.readlink(path) if stat.S_ISLNK(status.st_mode) else "")


def apply_patch(view: int, patch: Patch) -> None:
    """Make the changes in the workspace on which `view` is open. Files of settings get their placeholders again."""
    with Tree(f"/proc/self/fd/{view}") as target, Tree(patch.files) as source:
        modes: dict[str, int] = {}  # set last, so that folders stay writable until then
        for change in patch.changes:
            folder, _, name = change.path.rpartition("/")
            if change.after is None and target.stat(change.path) is None:
                continue
            parent = target.folder(folder, create=True)
            if folder not in modes and (mode := stat.S_IMODE(os.fstat(parent).st_mode)) & 0o700 != 0o700:
                modes[folder] = mode
                os.fchmod(parent, 0o700)
            present = target.stat(change.path)
            if not (change.after and change.after.kind == "dir" and present and stat.S_ISDIR(present.st_mode)):
                remove(name, parent)
            if change.after and change.kind == "file" and kind_of(change.path) == "settings":
                write_masked(source, change.path, parent, name, change.after.mode)
            elif change.after:
                create_entry(source, change.path, change.after, parent, name)
                if change.after.kind == "file":
                    os.utime(name, dir_fd=parent)  # so that build tools see the file as newer than their output
                if change.after.kind == "dir":
                    modes[change.path] = change.after.mode
        for folder in sorted(modes, reverse=True):
            os.fchmod(target.folder(folder), modes[folder])


def create_entry(source: Tree, path: str, entry: Entry, parent: int, name: str) -> None:
    """Make the entry under a new name. A file's content comes from `path` in `source`, and a folder starts empty."""
    if entry.kind == "dir":
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
    elif entry.kind == "symlink":
        os.symlink(entry.content, name, dir_fd=parent)
    elif entry.kind == "file":
        copy_file(source.at(path), (parent, name), entry.mode)


def set_aside(run: RunFolder, path: str) -> None:
    """Take a path out of the run's files, and keep it where nothing can land it."""
    os.makedirs(run.set_aside, 0o700, exist_ok=True)
    with Tree(run.files) as files, Tree(run.set_aside) as aside:
        (source, name), (target, _) = files.at(path), aside.at(path, create=True)
        os.fchmod(source, os.fstat(source).st_mode & 0o777 | 0o700)
        remove(name, target)
        os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
