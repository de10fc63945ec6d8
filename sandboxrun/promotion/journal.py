"""What a transaction is about to do, written down before it does it."""

import os
from typing import Self

from msgspec import Struct

from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree
from sandboxrun.promotion.site import FILES, TEMPORARY, UNDO, Site, journal_file
from sandboxrun.promotion.stamps import Stamps


class Swap(Struct, frozen=True, array_like=True, gc=False):
    """A path of the repository trades places with a slot on the same mount. Either may be empty."""

    path: str
    old: Stamps
    new: Stamps
    slot: str = ""  # in a bay; none where the new content moves straight from where the run keeps it
    in_repo: bool = False  # whether that bay is in the repository, or in the run's folder


class Mode(Struct, frozen=True, array_like=True, gc=False):
    """The mode that a path is left with on each outcome. Meanwhile its owner has access."""

    path: str
    inode: int
    before: int
    after: int


class Journal(Struct, frozen=True):
    id: str
    run: str
    undoing: bool
    modes: tuple[Mode, ...] = ()
    bays: tuple[str, ...] = ()  # temporary folders in the repository, one for each mount that the run is not on
    swaps: tuple[Swap, ...] = ()
    ctimes: dict[str, int] = {}  # of the files that were there before the run

    @property
    def source(self) -> str:
        return UNDO if self.undoing else FILES

    @property
    def sink(self) -> str:
        return FILES if self.undoing else UNDO

    @property
    def bay(self) -> str:
        return TEMPORARY + self.id


class Places:
    """The trees of a transaction. A rename needs two folders open at once, so each end has a Tree of its own."""

    def __init__(self, site: Site, journal: Journal) -> None:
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
