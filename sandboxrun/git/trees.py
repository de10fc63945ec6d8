"""Commits as trees and changes, so that they can be judged by the same code as the files of a workspace."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from sandboxrun.fs.copying import copy_file, copy_range
from sandboxrun.fs.paths import ancestors, join, name_of, parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.git.lfs import object_of
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change, Entry, tree_order
from sandboxrun.repo.edits import ABSENT, FOLDER_MODE, LINK, SUBMODULE, Edit, between
from sandboxrun.repo.git import Checkout, Git, as_lines, fields
from sandboxrun.workspace.states import Patch, WorkingTree


class CommitReader:
    """Reads the commits of one checkout. It unpacks blobs as they are stored, and runs no filter."""

    def __init__(self, git: Git, checkout: Checkout, working_tree: WorkingTree, scratch: Tree) -> None:
        """`git` is the repository that holds the commits. Each blob becomes a file in `scratch`, named by its id."""
        self.git, self.checkout, self.working_tree, self.scratch = git, checkout, working_tree, scratch

    def unpack(self, ids: Iterable[str]) -> None:
        """Write each blob to a file in `scratch`. One that git lacks, as in a partial clone, is left out."""
        if not (wanted := [id_ for id_ in dict.fromkeys(ids) if not self.scratch.stat(id_)]):
            return
        with tempfile.TemporaryFile(dir=self.scratch.root) as batch:  # so that a large blob is never held in memory
            self.git.git("cat-file", "--batch", stdin=as_lines(wanted), stdout=batch.fileno())
            batch.seek(0)
            for id_ in wanted:
                if (size := batch.readline().split()[-1]).isdigit():
                    with open(f"{self.scratch.root}/{id_}", "xb") as blob:
                        copy_range(batch.fileno(), blob.fileno(), batch.tell(), batch.tell() + int(size))
                    batch.seek(int(size) + 1, os.SEEK_CUR)
                    self._replace_pointer(id_)

    def _replace_pointer(self, id_: str) -> None:
        """Put the content of a new LFS object in place of its pointer, since that is what would land."""
        path = object_of(self.scratch.read(id_, builtin.MAX_PATH_BYTES) or b"")
        if path and os.path.exists(content := f"{self.git.git_dir}/{path}"):
            os.unlink(unpacked := f"{self.scratch.root}/{id_}")
            os.link(content, unpacked)

    def entry(self, mode: str, id_: str) -> Entry | None:
        if mode == LINK:
            self.unpack([id_])
            target = self.scratch.read(id_, builtin.MAX_PATH_BYTES) or b"/"  # so that an unusable link is refused
            return Entry("symlink", 0o777, content=os.fsdecode(target))
        if mode == FOLDER_MODE:
            return Entry("dir", 0o755)
        if mode == ABSENT:
            return None
        status = None if mode == SUBMODULE else self.scratch.stat(id_)
        return Entry("file", int(mode, 8) & 0o777, status.st_size if status else 0)

    def patch(self, edits: Sequence[Edit]) -> Patch:
        """Turn edits into changes, with their new content in a folder. A submodule is an empty file."""
        self.unpack(id_ for e in edits for mode, id_ in ((e.mode, e.id), (e.old_mode, e.old_id)) if mode != ABSENT)
        changes = []
        with Tree(tempfile.mkdtemp(dir=self.scratch.root)) as files:
            for edit in edits:
                path = join(self.checkout.path, edit.path)
                changes.append(Change(path, self.entry(edit.old_mode, edit.old_id), self.entry(edit.mode, edit.id)))
                if edit.mode not in (ABSENT, LINK):
                    parent, name = files.at(path, create=True)
                    if edit.has_blob:
                        copy_file(self.scratch.at(edit.id), (parent, name))
                    else:
                        os.mknod(name, dir_fd=parent)
            return Patch(sorted(changes, key=tree_order), files.root)


class CommitTree:
    """The repository as a commit has it. Paths outside the checkout, or in its submodules, come from the host."""

    def __init__(self, reader: CommitReader, commit: str | None) -> None:
        """If `commit` is None, the checkout is empty."""
        self.root, self._reader, self._commit = reader.working_tree.root, reader, commit

    @cached_property
    def _folders(self) -> dict[str, dict[str, tuple[str, str]]]:
        """The mode and the id of each name in each folder."""
        top = self._reader.checkout.path
        folders: dict[str, dict[str, tuple[str, str]]] = {top: {}}
        if not self._commit:
            return folders
        for row in fields(self._reader.git.git("ls-tree", "-r", "-t", "-z", self._commit)):
            details, _, path = row.partition("\t")
            mode, _, id_ = details.split()
            folders.setdefault(parent_of(join(top, path)), {})[name_of(path)] = mode, id_
        return folders

    def _object_at(self, path: str) -> tuple[str, str]:
        return self._folders.get(parent_of(path), {}).get(name_of(path), (ABSENT, ""))

    def _is_outside(self, path: str) -> bool:
        is_inside = path.startswith(join(self._reader.checkout.path, ""))
        return not is_inside or any(self._object_at(step)[0] == SUBMODULE for step in (path, *ancestors(path)))

    def lookup(self, path: str) -> Entry | None:
        if not path or self._is_outside(path):
            return self._reader.working_tree.lookup(path)
        return self._reader.entry(*self._object_at(path))

    def names(self, folder: str) -> Iterable[str]:
        return self._folders[folder] if folder in self._folders else self._reader.working_tree.names(folder)

    def content_of(self, path: str) -> tuple[Tree, str]:
        if self._is_outside(path):
            return self._reader.working_tree.content_of(path)
        self._reader.unpack([id_ := self._object_at(path)[1]])
        return self._reader.scratch, id_

    def patch_from_working_tree(self, is_hidden: Callable[[str], bool]) -> Patch:
        """Return what makes the user's files look like this commit. Files that git ignores stay as they are."""
        git, checkout = self._reader.git, self._reader.checkout
        paths = {edit.path for edit in between(git, checkout.resolve("HEAD"), self._commit)}.union(checkout.dirty())
        edits = []
        for path in paths:
            whole = join(checkout.path, path)
            mode, id_ = self._object_at(whole)
            if not (path.endswith("/") or mode == SUBMODULE or is_hidden(whole)):  # a nested clone ends with a slash
                edits.append(Edit(path, ABSENT, "", ABSENT if mode == FOLDER_MODE else mode, id_))
        return self._reader.patch(edits)


def empty_folders(edits: Sequence[Edit]) -> list[str]:
    """List the empty trees that a commit adds, given its edits with their folders. Only plumbing can make one."""
    filled = {parent_of(edit.path) for edit in edits}
    return [edit.path for edit in edits if edit.mode == FOLDER_MODE and edit.path not in filled]
