"""The differences between trees, as git lists them."""

from msgspec import Struct

from sandboxrun.repo.git import Checkout, Git, fields

RAW = ("-r", "--raw", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=none")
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


def parse_edits(output: bytes) -> list[Edit]:
    parts, edits = fields(output), []
    for header, path in zip(parts[::2], parts[1::2], strict=True):
        words = header.lstrip(":").split()
        sides = len(words) // 2  # more than two for a merge
        edits.append(Edit(path, words[0], words[sides], words[sides - 1], words[-2]))
    return edits


def between(git: Git, old: str | None, new: str | None, *options: str) -> list[Edit]:
    return parse_edits(git.git("diff-tree", *RAW, *options, old or _empty_tree(git), new or _empty_tree(git)))


def staged(checkout: Checkout, head: str | None, index: str) -> list[Edit]:
    base = head or _empty_tree(checkout)
    return parse_edits(checkout.git("diff-index", "--cached", *RAW, base, variables={"GIT_INDEX_FILE": index}))


def _empty_tree(git: Git) -> str:
    return git.lines("hash-object", "-t", "tree", "--stdin")[0]
