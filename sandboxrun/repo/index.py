"""Reading and changing the entries of an index file, which may have millions of them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache

from msgspec import Struct

from sandboxrun.fs.paths import ancestors, parent_of
from sandboxrun.repo.edits import Edit
from sandboxrun.repo.git import LITERAL_PATHS, Git, as_lines


class IndexEntry(Struct, frozen=True, gc=False):
    path: str
    mode: str
    id: str
    is_merged: bool
    is_skipped: bool  # whether it is marked skip-worktree


def read_index(git: Git, index: str, tops: Iterable[str] = ()) -> Iterator[IndexEntry]:
    """Yield the entries at and below these paths, or all of them."""
    variables = {"GIT_INDEX_FILE": index, **LITERAL_PATHS}
    for rows in git.records("ls-files", "--stage", "-t", "-z", "--", *tops, variables=variables):
        for row in rows:
            details, _, path = row.partition("\t")
            tag, mode, id_, stage = details.split()
            yield IndexEntry(path, mode, id_, stage == "0", tag == "S")


def write_entries(git: Git, index: str, edits: Iterable[Edit]) -> None:
    """Apply the edits. Deletions come first, so that a file can take the place of a folder."""
    rows = [f"{edit.mode} {edit.id}\t{edit.path}" for edit in sorted(edits, key=lambda edit: edit.mode)]
    _update(git, index, rows, "--index-info")


def mark_skipped(git: Git, index: str, paths: Collection[str]) -> None:
    _update(git, index, paths, "--skip-worktree", "--stdin")


def within_any(paths: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a path lies at or below one of these. It is quick for paths in an index's order."""
    tops = set(paths)

    @lru_cache(maxsize=1)
    def is_covered(folder: str) -> bool:
        return not tops.isdisjoint((folder, *ancestors(folder)))

    return lambda path: path in tops or is_covered(parent_of(path))


def _update(git: Git, index: str, rows: Collection[str], *options: str) -> None:
    if rows:
        git.git("update-index", "-z", *options, stdin=as_lines(rows, "\0"), variables={"GIT_INDEX_FILE": index})
