"""Moving the user's references and index, under git's own locks. Each step can be repeated, and reversed."""

import os
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from sandboxrun.errors import HostError
from sandboxrun.fs.durable import sync_folder
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import opened, remove
from sandboxrun.git.refs import OPERATIONS, GitUpdate, head_of, host_refs, short_name, tips
from sandboxrun.git.view import copy_index
from sandboxrun.linux.process import HELPER_SECONDS
from sandboxrun.repo.edits import ABSENT, Edit
from sandboxrun.repo.git import MAX_PATHSPECS, Checkout, read_or_empty
from sandboxrun.repo.head import point_head
from sandboxrun.repo.index import IndexEntry, mark_skipped, read_index, within_any, write_entries
from sandboxrun.repo.settings import as_variables

DURABLE = as_variables(("core.fsync", "all"))
_BRANCH_FILES = ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")  # each names a branch in use
_LOCK_SECONDS = 2.0  # an editor's `git status` holds a lock for less


class GitState:
    """The references of a checkout as they are now."""

    def __init__(self, checkout: Checkout) -> None:
        files, self._checkout = host_refs(checkout), checkout
        self.ids, self.head = tips(files), head_of(files)
        found = (what for name, what in OPERATIONS.items() if os.path.exists(f"{checkout.git_dir}/{name}"))
        self.operation = next(found, None)  # what is under way

    def value(self, ref: str) -> str | None:
        return self.head if ref == "HEAD" else self.ids.get(ref)

    def is_in_use(self, branch: str) -> bool:
        """Tell whether another worktree has the branch checked out, or any worktree is rebasing or bisecting it."""
        return branch in self._in_use

    @cached_property
    def _in_use(self) -> set[str]:
        checkout, common = self._checkout, self._checkout.common_dir
        folders = [common, *(f"{common}/worktrees/{name}" for name in names_in(f"{common}/worktrees"))]
        names = (os.fsdecode(read_or_empty(f"{folder}/{file}")).strip() for folder in folders for file in _BRANCH_FILES)
        rows = checkout.lines("worktree", "list", "--porcelain") if len(folders) > 1 else []
        branches = Counter(row.removeprefix("branch ") for row in rows if row.startswith("branch "))
        branches[self.head] -= 1
        return {*+branches, *(f"refs/heads/{short_name(name)}" for name in names if name)}


def obstacles(checkout: Checkout, update: GitUpdate) -> Iterator[tuple[str, str]]:
    """Yield each reference that is not as the update expects it, with the reason."""
    state, has_head = GitState(checkout), any(each.ref == "HEAD" for each in update.refs)
    for each in update.refs:
        if state.value(each.ref) != each.old:
            yield each.ref, "has moved meanwhile"
        elif each.ref == "HEAD" and state.operation:
            yield each.ref, f"cannot move while {state.operation} is under way"
        elif each.old != each.new and state.is_in_use(str(each.new) if each.ref == "HEAD" else each.ref):
            yield each.ref, "is in use in another worktree"
        elif each.ref == state.head and not has_head:
            yield each.ref, "has been checked out meanwhile"


def wait_for_locks(checkout: Checkout, update: GitUpdate) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    for path in (f"{checkout.git_dir}/index.lock", *_lock_files(checkout, update)):
        while os.path.lexists(path):
            if time.monotonic() > deadline:
                hint = "nothing was changed; let git finish, or delete that file if no git is running, and try again"
                raise HostError(f"git is busy: {path} exists", hint)
            time.sleep(0.02)


def lock_index(checkout: Checkout, owner: str) -> None:
    """Take git's lock on the index. It is a link whose text names the owner, so that recovery can tell it is ours."""
    if not _holds_lock(checkout, owner):
        os.symlink(f"sandboxrun-{owner}", f"{checkout.git_dir}/index.lock")


def unlock_index(checkout: Checkout, owner: str) -> None:
    if _holds_lock(checkout, owner):
        for name in ("sandboxrun-index", "sandboxrun-index.lock", "index.lock"):
            remove(f"{checkout.git_dir}/{name}")
        sync_folder(checkout.git_dir)


def is_begun(checkout: Checkout, update: GitUpdate, owner: str) -> bool:
    """Tell whether any part of the update may have been made.

    Our lock on the index shows that. So does a moved reference, in case the user has deleted the lock after a crash.
    """
    state = GitState(checkout)
    return _holds_lock(checkout, owner) or any(state.value(each.ref) != each.old for each in update.refs)


def move(checkout: Checkout, update: GitUpdate, message: str) -> list[str]:
    """Carry out what is left of an update. Return the references that are left alone because someone has moved them."""
    state = GitState(checkout)
    if moved := [each.ref for each in update.refs if state.value(each.ref) not in (each.old, each.new)]:
        return moved
    due = [each for each in update.refs if state.value(each.ref) != each.new]
    refs = [each for each in due if each.ref != "HEAD"]
    made = [f"update {e.ref} {e.new} {e.old}" if e.old else f"create {e.ref} {e.new}" for e in refs if e.new]
    _update_refs(checkout, made, message)
    for head in (each for each in due if each.ref == "HEAD"):
        _move_head(checkout, str(head.old), str(head.new))
    _update_refs(checkout, [f"delete {each.ref} {each.old}" for each in refs if not each.new], message)
    _update_index(checkout, update.index)
    chown_to_owner(checkout)
    folders = {os.path.dirname(path) for path in _lock_files(checkout, update)} | {checkout.git_dir}
    for folder in filter(os.path.isdir, folders):
        sync_folder(folder)
    return []


def clear_stale_locks(checkout: Checkout, update: GitUpdate, began: float) -> None:
    """Remove the locks that our git left when it was killed. They date from the transaction, and do not go away."""
    for path in _lock_files(checkout, update):
        with suppress(FileNotFoundError, NotADirectoryError):
            if 0 <= (made := os.stat(path).st_mtime) - began <= HELPER_SECONDS:
                time.sleep(min(max(made + _LOCK_SECONDS - time.time(), 0), _LOCK_SECONDS))
                if os.stat(path).st_mtime == made:
                    os.unlink(path)


def index_entries(checkout: Checkout, paths: Collection[str]) -> dict[str, IndexEntry]:
    """Return the index's entries at, below and above these paths."""
    is_asked, tops = within_any(paths), {path.partition("/")[0] for path in paths}
    above = {folder for path in paths for folder in ancestors(path)}
    entries = read_index(checkout, f"{checkout.git_dir}/index", tops if len(tops) <= MAX_PATHSPECS else ())
    return {entry.path: entry for entry in entries if entry.path in above or is_asked(entry.path)}


def chown_to_owner(checkout: Checkout) -> None:
    """Give the repository's owner the files that git made as root. Otherwise their next commit could fail."""
    owner = os.stat(checkout.common_dir)
    if os.geteuid() != 0 or not owner.st_uid:
        return
    places = [f"{checkout.common_dir}/{place}" for place in ("objects", "refs", "logs", "reftable", "lfs")]
    walks = [islice(os.fwalk(checkout.common_dir), 1), *map(os.fwalk, filter(os.path.isdir, places))]
    walks += [os.fwalk(checkout.git_dir)] if checkout.git_dir != checkout.common_dir else []
    for _, _, files, folder in chain.from_iterable(walks):
        for name in (".", *files):
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if status.st_uid == 0 and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def _holds_lock(checkout: Checkout, owner: str) -> bool:
    path = f"{checkout.git_dir}/index.lock"
    return os.path.islink(path) and os.readlink(path) == f"sandboxrun-{owner}"


def _lock_files(checkout: Checkout, update: GitUpdate) -> list[str]:
    refs = [*(each.ref for each in update.refs), "packed-refs"]
    return [f"{checkout.git_dir if ref == 'HEAD' else checkout.common_dir}/{ref}.lock" for ref in refs]


def _move_head(checkout: Checkout, old: str, new: str) -> None:
    message = f"checkout: moving from {short_name(old)} to {short_name(new)}"  # by which `git switch -` goes back
    if not new.startswith("refs/"):
        checkout.git("update-ref", "--no-deref", "-m", message, "HEAD", new, variables=DURABLE)
    elif checkout.has_ref_files:
        point_head(checkout, new, message)
    else:
        checkout.git("symbolic-ref", "-m", message, "HEAD", new, variables=DURABLE)


def _update_refs(checkout: Checkout, commands: list[str], message: str) -> None:
    if commands:
        checkout.lines("update-ref", "--no-deref", "-m", message, "--stdin", given=commands, **DURABLE)


def _update_index(checkout: Checkout, edits: Sequence[Edit]) -> None:
    """Change the entries that are as the edits expect them. We hold the lock, so git works on a copy."""
    if not edits:
        return
    entries, index = index_entries(checkout, [edit.path for edit in edits]), f"{checkout.git_dir}/index"
    versions = {path: (entry.mode, entry.id) for path, entry in entries.items()}
    due = [e for e in edits if versions.get(e.path, (ABSENT, e.old_id)) == (e.old_mode, e.old_id)]
    if not due:
        return
    draft = f"{checkout.git_dir}/sandboxrun-index"
    remove(f"{draft}.lock")
    copy_index(index, draft)
    write_entries(checkout, draft, due)
    is_sparse = dict(checkout.config).get("core.sparsecheckout") == "true"
    skipped = [
        edit.path
        for edit in due
        if edit.mode != ABSENT
        if (entries[edit.path].is_skipped if edit.path in entries else is_sparse)
        if not (is_sparse and os.path.lexists(f"{checkout.root}/{edit.path}"))
    ]
    mark_skipped(checkout, draft, skipped)
    with opened(draft) as fd:
        os.fchmod(fd, os.stat(index if os.path.exists(index) else f"{checkout.git_dir}/HEAD").st_mode & 0o777)
        os.fsync(fd)
    os.rename(draft, index)
