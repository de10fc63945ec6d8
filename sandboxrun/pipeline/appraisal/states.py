"""The repository as it is, or as it would be with a run's changes, read where the files lie."""

import stat
from collections import defaultdict
from collections.abc import Iterable

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry, entry_of
from sandboxrun.judge.checks.reading import MAX_BYTES, Unreadable
from sandboxrun.policy.units import show_size


class Present:
    def __init__(self, repo: Tree) -> None:
        self.root, self._repo = repo.root, repo
        self._entries: dict[str, Entry | None] = {}

    def lookup(self, path: str) -> Entry | None:
        if path not in self._entries:
            try:
                status = self._repo.stat(path)
            except PermissionError:  # nor can the command see or change it
                status = None
            link = self._repo.readlink(path) if status and stat.S_ISLNK(status.st_mode) else ""
            self._entries[path] = entry_of(status, link) if status else None
        return self._entries[path]

    def names(self, folder: str) -> Iterable[str]:
        try:
            return self._repo.names(folder)
        except PermissionError:
            return ()

    def read(self, path: str) -> bytes:
        return read_whole(self._repo, path)


class Landed:
    def __init__(self, present: Present, files: Tree, changes: Iterable[Change]) -> None:
        self.root, self._present, self._files = present.root, present, files
        self._after = {change.path: change.after for change in changes}
        self._names = defaultdict[str, set[str]](set)
        for path in self._after:
            folder, _, name = path.rpartition("/")
            self._names[folder].add(name)

    def lookup(self, path: str) -> Entry | None:
        return self._after[path] if path in self._after else self._present.lookup(path)

    def names(self, folder: str) -> Iterable[str]:
        """With those that are deleted, for which `lookup` finds nothing."""
        return self._names[folder].union(self._present.names(folder))

    def read(self, path: str) -> bytes:
        return read_whole(self._files, path) if path in self._after else self._present.read(path)


def read_whole(tree: Tree, path: str) -> bytes:
    try:
        data = tree.read(path, MAX_BYTES)
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None
    if data is None:
        raise Unreadable(f"only a regular file of up to {show_size(MAX_BYTES)} can be judged")
    return data
