"""The journal, which records what a transaction is about to do, and the stamps that identify the files it moves."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from msgspec import Struct, field

from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree
from sandboxrun.git.refs import GitUpdate
from sandboxrun.promotion.volumes import is_same_mode

JOURNAL = "journal.json"  # in the repository's state folder
FILES = "files"  # in a run's folder: the new content that has not landed, under its own paths
UNDO = "undo"  # what landing replaced or deleted, also under its own paths
SPARED = "spared"  # what a rollback could not put back, because someone had edited its place
STAGING = "bay"  # content on its way into or out of the repository
type Stamp = tuple[int, int, int, int]  # inode, type and mode, size, mtime
type Stamps = dict[str, Stamp]  # a whole subtree, parents first: "" is its top, "/a/b" lies inside
_Restored = dict[str, tuple[int, Stamp]]  # files that we put back: the ctime that each had, and its stamp now


class PromotionSite(Struct, frozen=True):
    repo: str
    state: str  # the repository's state folder: its lock, and the journal
    run: str
    environ: Mapping[str, str] = {}  # for git

    @property
    def journal_file(self) -> str:
        return f"{self.state}/{JOURNAL}"


class Swap(Struct, frozen=True, array_like=True, gc=False):
    """An exchange between a path of the repository and a slot on the same mount. Either side may be empty."""

    path: str
    old: Stamps
    new: Stamps
    slot: str = ""  # a path in a staging folder, or "" if the new content moves straight from the run's files
    in_repo: bool = False  # whether that staging folder is in the repository rather than in the run's folder
    by_rmdir: bool = False  # it removes an emptied folder, and keeps a new one with the same metadata instead


class ModeChange(Struct, frozen=True, array_like=True, gc=False):
    """A path's mode after a rollback and after a commit. During the transaction, its owner has access."""

    path: str
    inode: int
    before: int
    after: int


class Journal(Struct, frozen=True):
    id: str
    run: str
    undoing: bool
    modes: tuple[ModeChange, ...] = ()
    staging_folders: tuple[str, ...] = field(default=(), name="bays")  # one for each mount that the run is not on
    swaps: tuple[Swap, ...] = ()
    ctimes: dict[str, int] = {}  # of the files that were there before the run
    git: tuple[GitUpdate, ...] = ()

    @property
    def source(self) -> str:
        return UNDO if self.undoing else FILES

    @property
    def sink(self) -> str:
        return FILES if self.undoing else UNDO

    def note_restored(self) -> None:
        """Record the files that we put back, or our renames would look like edits when the run is applied again."""
        files = {
            path: (self.ctimes[path], mark)
            for swap in self.swaps
            for member, mark in (swap.new if self.undoing else swap.old).items()
            if (path := swap.path + member) in self.ctimes
        }
        if files:
            stored.save(f"{self.run}/restored.json", restored(self.run) | files)


class OpenTrees(ExitStack):
    """The trees of a transaction. A rename needs two folders open at once, so each end has a Tree of its own."""

    def __init__(self, site: PromotionSite, journal: Journal) -> None:
        super().__init__()
        self._source = journal.source
        with ExitStack() as stack:
            self._trees = [stack.enter_context(Tree(root)) for root in (site.repo, site.repo, site.run, site.run)]
            self.push(stack.pop_all())
        self.repo, self._repo_slots, self.run, self._run_slots = self._trees

    def slot(self, swap: Swap) -> tuple[Tree, str]:
        tree = self._repo_slots if swap.in_repo else self._run_slots
        return tree, swap.slot or f"{self._source}/{swap.path}"

    def forget(self) -> None:
        for tree in self._trees:
            tree.forget()


def needs_recovery(state: str) -> bool:
    """Tell whether a journal exists. If its transaction is still running, `recover` will find nothing to do."""
    return os.access(f"{state}/{JOURNAL}", os.F_OK)


def stamp(status: os.stat_result) -> Stamp:
    """Identify a file or folder, ignoring the permissions that a transaction adds for its own access."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, stat.S_IFDIR, 0, 0
    return status.st_ino, status.st_mode | stat.S_IRUSR, status.st_size, status.st_mtime_ns


def is_same_stamp(tree: Tree, now: Stamp, recorded: Stamp | None) -> bool:
    """Tell whether two stamps are equal, apart from permissions that Kubernetes' fsGroup has added between them."""
    if not recorded or (now[0], now[1] & ~0o777, *now[2:]) != (recorded[0], recorded[1] & ~0o777, *recorded[2:]):
        return False
    return is_same_mode(tree, now[1], recorded[1])


def is_folder(mark: Stamp) -> bool:
    return mark[1] == stat.S_IFDIR


def walk(tree: Tree, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield everything at and below `top`, parents first, under the keys that `Stamps` uses."""
    pending = [""]
    while pending:
        member = pending.pop()
        if status := tree.stat(top + member):
            yield member, status
            if stat.S_ISDIR(status.st_mode):
                pending.extend(f"{member}/{name}" for name in tree.names(top + member))


def stamp_tree(tree: Tree, top: str) -> Stamps:
    if (status := tree.stat(top)) and not stat.S_ISDIR(status.st_mode):  # most swaps are of one file
        return {"": stamp(status)}
    return {member: stamp(status) for member, status in walk(tree, top)}


def restored(run: str) -> _Restored:
    try:
        return stored.load(f"{run}/restored.json", _Restored)
    except FileNotFoundError:
        return {}
