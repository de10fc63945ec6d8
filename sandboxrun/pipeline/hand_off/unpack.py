"""A bundle's content into a run's folder, and its claims into changes of this repository."""

import hashlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.fs.durable import write_all
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, Entry, tree_order
from sandboxrun.pipeline.scene import Scene
from sandboxrun.store.bundle import Item, Reader, Side
from sandboxrun.workspace.scan import entry_at


def unpack(scene: Scene, reader: Reader) -> ChangeSet:
    """What is here before each change comes from the repository. Where the bundle says otherwise, it is stale."""
    os.mkdir(scene.run.files, 0o700)
    with Tree(scene.run.files) as files, Tree(scene.survey.repo) as repo:
        sizes = {item.path: _write(files, item, chunks) for item, chunks in reader.contents()}
        changes = []
        for item in reader.manifest.items:
            if item.after and item.after.kind == "dir":
                files.folder(item.path, create=True)
            elif item.after and item.after.kind == "symlink":
                parent, name = files.at(item.path, create=True)
                os.symlink(item.after.content, name, dir_fd=parent)
            changes += _change(scene, repo, item, sizes.get(item.path, 0))
    return ChangeSet(tuple(sorted(changes, key=tree_order)))


def _write(files: Tree, item: Item, chunks: Iterator[bytes]) -> int:
    parent, name = files.at(item.path, create=True)
    digest, size = hashlib.sha256(), 0
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    try:
        for chunk in chunks:
            digest.update(chunk)
            write_all(fd, chunk)
            size += len(chunk)
    finally:
        os.close(fd)
    if not item.after or digest.hexdigest() != item.after.content:
        raise UsageError(f"the bundle is damaged: {item.path} is not what its manifest says", "export the run again")
    return size


def _change(scene: Scene, repo: Tree, item: Item, size: int) -> list[Change]:
    before = entry_at(repo, item.path)
    side = item.after
    after = Entry(side.kind, side.mode, size, "" if side.kind == "dir" else side.content) if side else None
    if before and before.kind == "file" and not scene.survey.is_hidden(item.path):
        before = replace(before, content=repo.digest(item.path))
    is_base = _is_same(before, item.before)
    if (
        is_base
        and before
        and after
        and item.before
        and (item.before.kind, item.before.mode) == (after.kind, after.mode)
    ):
        after = replace(after, mode=before.mode)  # the run left the mode alone, and checkouts differ by their umask
    # Already so: deleted here too, or a folder that was made here too.
    if not (before or after) or (before and after and before.kind == after.kind == "dir" and not item.before):
        return []
    return [Change(item.path, before, after, stale=not is_base)]


def _is_same(here: Entry | None, claimed: Side | None) -> bool:
    if here is None or claimed is None:
        return here is None and claimed is None
    return (here.kind, here.content, here.mode & 0o100) == (claimed.kind, claimed.content, claimed.mode & 0o100)
