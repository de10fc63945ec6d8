"""What a transaction is about to do, written down before it does it, and the stamps that recognise its files."""

import os
import stat
from collections.abc import Iterator
from typing import Self

from msgspec import Struct, field

from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree

FILES = "files"  # in a run's folder: the new content that has not landed, under its own paths
UNDO = "undo"  # what landing displaced, likewise
SPARED = "spared"  # what a rollback could not put back, because someone had edited its place
STAGING = "bay"  # content in transit
TEMPORARY = ".sandboxrun-"  # how the name of a staging in the repository starts
Stamp = tuple[int, int, int, int]  # inode, type and mode, size, mtime
Stamps = dict[str, Stamp]  # a whole subtree, parents first: "" is its top, "/a/b" lies inside
Restored = dict[str, tuple[int, Stamp]]  # files that we put back: the ctime that each had, and its stamp now


class PromotionSite(Struct, frozen=True):
    repo: str
    state: str  # the repository's state folder: its lock, and the journal
    run: str


def journal_file(state: str) -> str:
    return f"{state}/journal.json"


def needs_recovery(state: str) -> bool:
    """Also true while another process is promoting; `recover`, under the lock, then finds nothing."""
    return os.access(journal_file(state), os.F_OK)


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


def stamp_tree(tree: Tree, top: str) -> Stamps:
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


class Swap(Struct, frozen=True, array_like=True, gc=False):
    """A path of the repository trades trees with a slot on the same mount. Either may be empty."""

    path: str
    old: Stamps
    new: Stamps
    slot: str = ""  # in a staging; none where the new content moves straight from where the run keeps it
    in_repo: bool = False  # whether that staging is in the repository, or in the run's folder


class ModeChange(Struct, frozen=True, array_like=True, gc=False):
    """The mode that a path is left with on each outcome. Meanwhile its owner has access."""

    path: str
    inode: int
    before: int
    after: int


class Journal(Struct, frozen=True):
    id: str
    run: str
    undoing: bool
    modes: tuple[ModeChange, ...] = ()
    staging_folders: tuple[str, ...] = field(
        default=(), name="bays"
    )  # temporary folders in the repository, one for each mount that the run is not on
    swaps: tuple[Swap, ...] = ()
    ctimes: dict[str, int] = {}  # of the files that were there before the run

    @property
    def source(self) -> str:
        return UNDO if self.undoing else FILES

    @property
    def sink(self) -> str:
        return FILES if self.undoing else UNDO

    @property
    def staging(self) -> str:
        return TEMPORARY + self.id


class OpenTrees:
    """The trees of a transaction. A rename needs two folders open at once, so each end has a Tree of its own."""

    def __init__(self, site: PromotionSite, journal: Journal) -> None:
        self._source = journal.source
        self._trees: list[Tree] = []
        try:
            self._trees.extend(Tree(root) for root in (site.repo, site.repo, site.run, site.run))
        except OSError:
            self.__exit__()
            raise
        self.repo, self._repo_slots, self.run, self._run_slots = self._trees

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for tree in self._trees:
            tree.__exit__()

    def slot(self, swap: Swap) -> tuple[Tree, str]:
        return self._repo_slots if swap.in_repo else self._run_slots, swap.slot or f"{self._source}/{swap.path}"

    def forget(self) -> None:
        for tree in self._trees:
            tree.forget()


def save(state: str, journal: Journal) -> None:
    stored.save(journal_file(state), journal)


def load(state: str) -> Journal | None:
    try:
        return stored.load(journal_file(state), Journal)
    except FileNotFoundError:
        return None


def close(state: str) -> None:
    """Not synced: a journal that comes back after a power loss finds nothing left to do."""
    os.unlink(journal_file(state))
