"""Listing the versions of files that commits bring, a few at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandboxrun.fs.paths import join
from sandboxrun.repo.edits import ABSENT, FOLDER_MODE, SUBMODULE, diff_tree, empty_tree, parse_edits
from sandboxrun.repo.git import Git, GitError

type Version = tuple[str, str]  # the path of a file, and the id of its blob
_FOLDERS_PER_CALL = 10_000


class TreePair(NamedTuple):
    old: str
    new: str
    path: str = ""


def versions_between(git: Git, pairs: Sequence[TreePair]) -> Iterator[list[Version]]:
    """Yield the versions that the new tree of each pair has, and the old one lacks.

    Git compares one level at a time. It would hold a recursive difference in memory, at 300 bytes for each file.
    """
    pending = list(pairs)
    while batch := pending[-_FOLDERS_PER_CALL:]:
        del pending[-_FOLDERS_PER_CALL:]
        yield from _compare(git, batch, pending)


def versions_of_merges(git: Git, commits: Sequence[str]) -> Iterator[list[Version]]:
    """Yield the versions that each of these commits has, and none of its parents."""
    for parts in diff_tree(git, "-r", "-c", "--no-commit-id", "--stdin", given=commits) if commits else ():
        yield [(edit.path, edit.id) for edit in parse_edits([parts]) if edit.has_blob]


def _compare(git: Git, pairs: list[TreePair], below: list[TreePair]) -> Iterator[list[Version]]:
    """Yield the new versions of the files directly in these trees, and add their changed folders to `below`."""
    nothing, answered, prefix = empty_tree(git), 0, ""
    for parts in diff_tree(git, "--stdin", given=(f"{pair.old} {pair.new}" for pair in pairs)):
        versions = []
        for text, name in zip(parts[::2], parts[1::2], strict=False):
            lines, _, header = text.partition(":")
            if lines:  # git repeats each pair on a line, ahead of its differences
                answered += lines.count("\n")
                prefix = join(pairs[answered - 1].path, "")
            old_mode, mode, old_id, id_, _ = header.split(" ")
            if mode == FOLDER_MODE:
                below.append(TreePair(old_id if old_mode == FOLDER_MODE else nothing, id_, prefix + name))
            elif mode not in (ABSENT, SUBMODULE):
                versions.append((prefix + name, id_))
        answered += parts[-1].count("\n") if len(parts) % 2 else 0
        yield versions
    if answered != len(pairs):
        raise GitError("diff-tree", git.root, "a tree is missing")
