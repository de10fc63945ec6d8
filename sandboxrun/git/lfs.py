"""Git LFS, whose filter runs in the sandbox. The command reads the user's objects, and commits carry new ones."""

import os
import re
from collections.abc import Iterable

from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git import refs
from sandboxrun.repo.git import Checkout, Git

LFS_HEADER = b"version https://git-lfs.github.com/spec/"
# These are our own values, because the user's may name a script or hold a token.
LFS_SETTINGS = {
    "filter.lfs.clean": "git-lfs clean -- %f",
    "filter.lfs.smudge": "git-lfs smudge -- %f",
    "filter.lfs.process": "git-lfs filter-process",
    "filter.lfs.required": "true",
}
_POINTER = re.escape(LFS_HEADER) + rb"v1\noid sha256:([0-9a-f]{64})\nsize \d{1,15}\n"
_MAX_POINTER_BYTES = 200


def uses_lfs(checkout: Checkout) -> bool:
    return any(key in LFS_SETTINGS for key, _ in checkout.config)


def shareable_objects(checkout: Checkout, hidden: Iterable[str]) -> str | None:
    """Return the folder of the user's LFS objects, unless it may hold a version of one of the hidden paths."""
    folder = f"{checkout.common_dir}/lfs/objects"
    if not (uses_lfs(checkout) and os.path.isdir(folder)):
        return None
    return None if checkout.attributes(hidden, "filter") else folder


def object_of(pointer: bytes) -> str | None:
    """Return the path, within a git folder, of the object that a pointer stands for."""
    oid = found[1].decode() if (found := re.fullmatch(_POINTER, pointer)) else None
    return oid and f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def objects_of(git: Git, ids: Iterable[str]) -> set[str]:
    """Return the paths of the objects that any of these blobs point to."""
    small = [id_ for id_, size in git.sizes(ids).items() if size <= _MAX_POINTER_BYTES]
    return {path for content in git.contents(small) if (path := object_of(content or b""))}


def keep_objects(git: Git, ids: Iterable[str], scratch_git: Tree) -> None:
    """Take from the command's .git each object that one of these blobs points to, if it has the content named."""
    if not scratch_git.is_folder("lfs"):
        return
    present = set(refs.plain_files(scratch_git, "lfs"))
    with Tree(git.git_dir) as kept:
        for path in objects_of(git, ids) & present:
            if scratch_git.digest(path) == name_of(path):
                copy_file(scratch_git.at(path), kept.at(path, create=True), 0o644)


def publish_objects(git: Git, checkout: Checkout) -> None:
    """Copy the objects that `keep_objects` took into the user's repository."""
    with Tree(git.git_dir) as kept:
        for path in refs.plain_files(kept, "lfs"):
            if not os.path.exists(target := f"{checkout.common_dir}/{path}"):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                remove(draft := f"{target}.tmp")
                copy_file(kept.at(path), (None, draft))
                os.rename(draft, target)
