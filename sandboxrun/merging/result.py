"""The result of merging a run's changes with the repository."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.judge.findings import Finding

OVERLAP = "in the same lines"


class Merge(Struct):
    """A run's changes as they apply to the repository now."""

    change_set: ChangeSet
    own: dict[str, Change] = {}  # the run's own change of each file whose change was replaced
    merged: list[str] = []  # those of them that hold edits of both sides
    marked: list[str] = []  # those that have conflict markers
    unmerged: dict[str, str] = {}  # why each of the other files that the user has changed is a conflict
    bases: list[Change] = []  # changes that would put their bases back, with the content in the run's `bases`
    versions: dict[str, tuple[int, int] | None] = {}  # the inode and the ctime of each file when we looked

    def explained(self, conflict: Finding) -> Finding:
        """Add to a conflict why its file was not merged."""
        reason = self.unmerged.get(conflict.path or "")
        return replace(conflict, message=f"{conflict.message}, {reason}") if reason else conflict

    def is_outdated(self, repo: str) -> bool:
        with Tree(repo) as tree:
            return versions_of(tree, self.versions) != self.versions


def versions_of(repo: Tree, paths: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    versions: dict[str, tuple[int, int] | None] = {}
    for path in paths:
        try:
            status = repo.stat(path)
        except PermissionError:  # promotion gives itself access to such a folder
            status = None
        versions[path] = status and (status.st_ino, status.st_ctime_ns)
    return versions
