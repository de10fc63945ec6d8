"""Commits as trees and changes, so that they can be judged by the same code as the files of a workspace."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from sandboxrun.fs.copying import copy_file, copy_range
from sandboxrun.fs.paths import ancestors, join, name_of, parent_of, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.git.lfs import object_of
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change, Entry, tree_order
from sandboxrun.repo.edits import ABSENT, FOLDER_MODE, LINK, SUBMODULE, Edit, between
from sandboxrun.repo.git import LITERAL_PATHS, MAX_PATHSPECS, Checkout, Git, as_lines
from sandboxrun.workspace.states import Patch, WorkingTree

_MAX_LISTINGS = 10
_NOTHING = ABSENT, ""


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

    def __init__(self, reader: CommitReader, commit: str | None, near: Iterable[str] = ()) -> None:
        """If `commit` is None, the checkout is empty. `near` are the paths in it that are likely to be looked up."""
        self.root, self._reader, self._commit = reader.working_tree.root, reader, commit
        self._top = reader.checkout.path
        self._folders: dict[str, dict[str, tuple[str, str]]] = {}  # the mode and the id of each name, within `_top`
        self._likely, self._listings = set(near), 0

    def _entries(self, folder: str) -> dict[str, tuple[str, str]]:
        """List a folder of the commit, with those that are likely to follow. If many are needed, list them all."""
        if folder not in self._folders and self._commit:
            wanted = {folder, *(above for path in self._likely for above in ancestors(path))}
            self._likely, self._listings = set(), self._listings + 1
            is_whole = len(wanted) > MAX_PATHSPECS or self._listings > _MAX_LISTINGS
            options = ["-r", self._commit] if is_whole else [self._commit, "--", *(f"./{join(f, '')}" for f in wanted)]
            rows = self._reader.git.records("ls-tree", "-t", "-z", *options, variables=LITERAL_PATHS)
            for details, _, path in (row.partition("\t") for row in chain.from_iterable(rows)):
                if is_whole or parent_of(path) in wanted:
                    mode, _, id_ = details.split()
                    self._folders.setdefault(parent_of(path), {})[name_of(path)] = mode, id_
        return self._folders.setdefault(folder, {})

    def _object_at(self, path: str) -> tuple[str, str]:
        """Return the mode and the id at a path inside the checkout."""
        found, folder = (FOLDER_MODE, ""), ""
        for name in relative_to(path, self._top).split("/"):
            found = self._entries(folder).get(name, _NOTHING) if found[0] == FOLDER_MODE else _NOTHING
            folder = join(folder, name)
        return found

    def _is_outside(self, path: str) -> bool:
        inside = [step for step in (path, *ancestors(path)) if step.startswith(join(self._top, ""))]
        return not inside or any(self._object_at(step)[0] == SUBMODULE for step in inside)

    def lookup(self, path: str) -> Entry | None:
        if not path or self._is_outside(path):
            return self._reader.working_tree.lookup(path)
        return self._reader.entry(*self._object_at(path))

    def names(self, folder: str) -> Iterable[str]:
        if folder == self._top or (not self._is_outside(folder) and self._object_at(folder)[0] == FOLDER_MODE):
            return self._entries(relative_to(folder, self._top))
        return self._reader.working_tree.names(folder)

    def content_of(self, path: str) -> tuple[Tree, str]:
        if self._is_outside(path):
            return self._reader.working_tree.content_of(path)
        self._reader.unpack([id_ := self._object_at(path)[1]])
        return self._reader.scratch, id_

    def patch_from_working_tree(self, is_hidden: Callable[[str], bool]) -> Patch:
        """Return what makes the user's files look like this commit. Files that git ignores stay as they are."""
        git, checkout = self._reader.git, self._reader.checkout
        paths = {edit.path for edit in between(git, checkout.resolve("HEAD"), self._commit)}.union(checkout.dirty())
        self._likely |= paths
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
