"""What a run did to the repository's paths, and the parts of that which can land by themselves."""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs.paths import ancestors, parent_of
from sandboxrun.judge.findings import Finding

type Kind = Literal["file", "dir", "symlink", "special"]
type Op = Literal["add", "modify", "delete"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink"}


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """What is at a path."""

    kind: Kind
    mode: int  # the nine permission bits
    size: int = 0
    content: str = ""  # a link's target, or a file's SHA-256 once it has been read
    inode: int = 0
    ctime_ns: int = 0


class Change(Struct, frozen=True, array_like=True, gc=False):
    """One path. Every path inside an added, deleted or replaced folder has a Change of its own."""

    path: str
    before: Entry | None  # in the repository, when the run ended
    after: Entry | None
    stale: bool = False  # the repository changed here during the run, so `before` is not what the command saw

    @property
    def op(self) -> Op:
        return "delete" if self.after is None else "add" if self.before is None else "modify"

    @property
    def kind(self) -> Kind:
        entry = self.after or self.before
        return entry.kind if entry else "file"


class Touch(Struct, frozen=True, array_like=True):
    """A path that the run created, wrote, moved or deleted at some time, whatever is there now."""

    path: str
    is_dir: bool
    is_new: bool = False  # it was not there at the start
    moved_to: str | None = None  # where it last went; "" for a folder that was not watched


class ChangeSet(Struct, frozen=True):
    changes: tuple[Change, ...] = ()  # in tree order
    touches: tuple[Touch, ...] = ()
    findings: tuple[Finding, ...] = ()  # from the scan, and about what else the command did
    gaps: tuple[str, ...] = ()  # what could not be observed during the run
    moves: dict[str, str] = {}  # the old path of each moved folder, by its new one
    moved_along: frozenset[str] = frozenset()  # both ends of the user's ignored files in those folders
    left_out: frozenset[str] = frozenset()  # folders that are discarded whole, such as new git worktrees
    # The files that the host changed before the command first wrote them, each with the ctime that this gave it.
    # A file that has another ctime by now has no known base.
    changed_first: dict[str, int] = {}

    def origin_of(self, path: str) -> str | None:
        """Return where a path in a moved folder was before."""
        if not self.moves:
            return None
        folder = next((each for each in (path, *ancestors(path)) if each in self.moves), None)
        return folder and self.moves[folder] + path[len(folder) :]

    def paths(self) -> dict[str, bool]:
        """Return every path that was touched or changed, each with whether it is a folder."""
        return {touch.path: touch.is_dir for touch in self.touches} | {c.path: c.kind == "dir" for c in self.changes}


class Creation(Struct, frozen=True):
    """A new file that a quota counts."""

    quota: str
    path: str
    id: str
    field: str | None


class NewCommit(Struct, frozen=True):
    id: str  # its hash inside the sandbox
    subject: str
    made_on: str  # a branch, `detached` or `stash`
    checkout: str  # "" for the top
    branch: str | None = None  # where it has landed


def entry_of(status: os.stat_result, content: str = "") -> Entry:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "special")
    size = status.st_size if kind == "file" else 0
    return Entry(kind, status.st_mode & 0o777, size, content, status.st_ino, status.st_ctime_ns)


def tree_order(change: Change) -> str:
    """Return a sort key that puts each folder directly before its content."""
    return change.path.replace("/", "\0")


def net_changes(earlier: Iterable[Change], later: Iterable[Change]) -> tuple[Change, ...]:
    """Combine changes that were made one after another. A path that came and went has a change with neither side."""
    net = {change.path: change for change in earlier}
    for change in later:
        first = net.get(change.path)
        net[change.path] = Change(change.path, first.before, change.after) if first else change
    return tuple(sorted(net.values(), key=tree_order))


def link_text(entry: Entry | None) -> str | None:
    return entry.content if entry and entry.kind == "symlink" else None


def changes_under(changes: Sequence[Change], tops: Collection[str]) -> tuple[Change, ...]:
    """Return the changes at or below these paths, and the new folders that lead to them."""
    parents = {folder for top in tops for folder in ancestors(top)}
    return tuple(c for c in changes if _is_under(c.path, tops) or (c.path in parents and _makes_folder(c)))


def changes_without(changes: Sequence[Change], refused: Collection[str]) -> tuple[Change, ...]:
    """Leave out the refused paths, the changes that cannot land without them, and new folders that they leave empty."""
    # A folder that is refused only its deletion or its new mode still lets permitted changes inside it land.
    shallow = {c.path for c in changes if c.before and c.before.kind == c.kind == "dir"}
    deep = set(refused) - shallow
    above = {folder for path in refused for folder in ancestors(path)}
    rest: list[Change] = []
    filled: set[str] = set()
    for change in reversed(changes):
        removes_folder = change.after is None or change.kind != "dir"
        needs_refused = change.path in above and (
            removes_folder or (_makes_folder(change) and change.path not in filled)
        )
        if not (needs_refused or change.path in refused or _is_under(change.path, deep)):
            rest.append(change)
            filled.add(parent_of(change.path))
    return tuple(reversed(rest))


def protect_hidden(change_set: ChangeSet, private: Iterable[str]) -> ChangeSet:
    """Protect the hidden files, which may have appeared since the run. Not even --overwrite removes them."""
    holders = {folder for path in private for folder in ancestors(path)}
    changes = tuple(change for change in change_set.changes if change.after or change.path not in holders)
    findings = (
        Finding("builtin.hidden", "refuse", "replaces a folder that holds hidden files", change.path)
        for change in changes
        if change.path in holders and change.kind != "dir"
    )
    return replace(change_set, changes=changes, findings=tuple(dict.fromkeys((*change_set.findings, *findings))))


def _is_under(path: str, tops: Collection[str]) -> bool:
    return path in tops or "" in tops or any(folder in tops for folder in ancestors(path))


def _makes_folder(change: Change) -> bool:
    return change.kind == "dir" and change.after is not None and not (change.before and change.before.kind == "dir")
