"""The differences between trees, as git lists them."""

import hashlib
from collections.abc import Iterable, Iterator

from msgspec import Struct

from sandboxrun.repo.git import LITERAL_PATHS, Checkout, Git

_RAW = ("--raw", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=none")
ABSENT, FOLDER_MODE, LINK, SUBMODULE = "000000", "040000", "120000", "160000"


class Edit(Struct, frozen=True, gc=False):
    path: str
    old_mode: str
    old_id: str
    mode: str
    id: str

    @property
    def has_blob(self) -> bool:
        return self.mode not in (ABSENT, SUBMODULE)

    def reversed(self) -> Edit:
        return Edit(self.path, self.mode, self.id, self.old_mode, self.old_id)


def parse_edits(output: Iterable[list[str]]) -> Iterator[Edit]:
    for parts in output:
        for header, path in zip(parts[::2], parts[1::2], strict=True):
            words = header.lstrip(":").split()
            sides = len(words) // 2  # more than two for a merge
            yield Edit(path, words[0], words[sides], words[sides - 1], words[-2])


def diff_tree(git: Git, *arguments: str, given: Iterable[str] = ()) -> Iterator[list[str]]:
    """Yield the output of `git diff-tree` in parts. Paths among the arguments are no patterns."""
    # Git would read the whole index, which a comparison of trees does not need.
    variables = {"GIT_INDEX_FILE": f"{git.git_dir}/sandboxrun-no-index", **LITERAL_PATHS}
    return git.records("diff-tree", *_RAW, *arguments, given=given, size=2, variables=variables)


def between(git: Git, old: str | None, new: str | None, *options: str) -> list[Edit]:
    return list(parse_edits(diff_tree(git, "-r", *options, old or empty_tree(git), new or empty_tree(git))))


def staged(checkout: Checkout, head: str | None, index: str) -> list[Edit]:
    arguments = ("diff-index", "--cached", *_RAW, head or empty_tree(checkout))
    return list(parse_edits(checkout.records(*arguments, size=2, variables={"GIT_INDEX_FILE": index})))


def empty_tree(git: Git) -> str:
    return hashlib.new(git.object_format, b"tree 0\0").hexdigest()
