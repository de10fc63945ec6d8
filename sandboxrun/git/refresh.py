"""Keeping the scratch .git of a live run up to date with its own landings and with the user's commits."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs import durable, stored
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import join, name_of, relative_to
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.cache import open_view
from sandboxrun.git.refs import (
    MAX_REF_BYTES,
    OPERATIONS,
    STASHES,
    RefFiles,
    differ,
    head_of,
    host_refs,
    is_branch_or_tag,
    tips,
)
from sandboxrun.git.scratch import GitBaseline, history_request, load_git_baselines
from sandboxrun.git.view import HistoryView, copy_index, with_replacements
from sandboxrun.repo.edits import staged
from sandboxrun.repo.git import Checkout, GitError
from sandboxrun.repo.index import write_entries
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.repository import Repository

_STAGING = ("add", "rm", "mv", "apply", "update-index", "read-tree")
_BUSY = ("index.lock", "HEAD.lock", *OPERATIONS)
_SHARED = ("refs/heads/", "refs/tags/", "refs/remotes/")


def advance_baselines(run: RunFolder, landed: Mapping[str, RefFiles]) -> None:
    """Make the branches, tags and HEAD that have landed the starting point of each checkout."""
    baselines = load_git_baselines(run)
    for number, baseline in enumerate(baselines):
        if not baseline.view.is_cut and differ(files := landed.get(baseline.path, baseline.refs), baseline.refs):
            kept = {ref: id_ for ref, id_ in _named(baseline.refs).items() if not is_branch_or_tag(ref)}
            moved = {ref: id_ for ref, id_ in tips(files).items() if is_branch_or_tag(ref)}
            baselines[number] = _with_refs(baseline, kept | moved, files.get("HEAD", ""))
    stored.save(run.git_baselines, baselines, sync=False)


def has_staged(calls: Sequence[Sequence[str]]) -> bool:
    """Tell whether the last of these git commands that concerned the index left something staged."""
    return next((call[0] in _STAGING for call in reversed(calls) if call[0] in (*_STAGING, "commit")), False)


class GitUpdater:
    """Gives the command the user's new commits and references, wherever it has not moved those itself."""

    def __init__(
        self, repository: Repository, run: RunFolder, pause: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._repository, self._run, self._pause = repository, run, pause

    def update(self, view: Tree, *, is_staged: bool) -> bool:
        """Update each checkout, and tell whether that is complete. It must wait while git is busy on either side."""
        baselines, is_complete = load_git_baselines(self._run), True
        checkouts = {checkout.path: checkout for checkout in self._repository.checkouts}
        for number, baseline in enumerate(baselines):
            checkout = checkouts[baseline.path]
            if baseline.view.is_cut or _shared(host_refs(checkout)) == _shared(baseline.refs):
                continue
            if updated := self._update(view, checkout, baseline, is_staged):
                baselines[number] = updated
                stored.save(self._run.git_baselines, baselines, sync=False)
            is_complete = is_complete and bool(updated)
        return is_complete

    def _update(self, view: Tree, checkout: Checkout, baseline: GitBaseline, is_staged: bool) -> GitBaseline | None:
        top, draft = join(checkout.path, ".git"), f"{self._run.scratch}/git-update"
        is_locked = os.path.lexists(f"{checkout.git_dir}/index.lock")
        if is_locked or any(view.stat(f"{top}/{name}") for name in _BUSY):
            return None
        remove(draft)
        os.mkdir(draft, 0o700)
        host = host_refs(checkout)
        copy_index(f"{checkout.git_dir}/index", index := f"{draft}/index")
        request = history_request(self._repository, self._run, checkout, tips(host).get("HEAD"), index)
        history = open_view(request, f"{draft}/pack")
        if history.is_cut:
            return baseline
        _add_packs(f"{draft}/pack", history, baseline)
        withheld = tuple(sorted({*baseline.view.withheld, *history.withheld}))
        baseline = replace(baseline, view=replace(baseline.view, withheld=withheld))
        with self._pause():
            if any(view.stat(f"{top}/{name}") for name in _BUSY):
                return None
            if is_staged and (status := view.stat(f"{top}/index")) and stat.S_ISREG(status.st_mode):
                copy_file(view.at(f"{top}/index"), (None, own := f"{draft}/own-index"))
                _carry_staged(checkout, baseline.head, own, index)
            return _write(view, top, baseline, with_replacements(host, withheld), index)


def _carry_staged(checkout: Checkout, head: str | None, own: str, index: str) -> None:
    """Stage in the user's index what the command has staged in its own, wherever the user's has not changed."""
    with log.best_effort("keep what the command has staged", GitError):
        newer = {edit.path for edit in staged(checkout, head, index)}
        write_entries(checkout, index, [edit for edit in staged(checkout, head, own) if edit.path not in newer])


def _write(view: Tree, top: str, baseline: GitBaseline, host: RefFiles, index: str) -> GitBaseline:
    """Write the user's references into the scratch .git, and return the baseline that goes with that."""
    paths = [path for name in ("HEAD", "packed-refs", "refs") for path, _ in files_below(view, f"{top}/{name}")]
    files = {relative_to(path, top): os.fsdecode(view.read(path, MAX_REF_BYTES) or b"") for path in paths}
    inside, start, theirs = _named(files), _named(baseline.refs), _named(host)
    is_head_free = (head_of(files), tips(files).get("HEAD")) == (head_of(baseline.refs), baseline.head)
    changed = (ref for ref in start.keys() | theirs.keys() if start.get(ref) != theirs.get(ref) and ref != "refs/stash")
    free = {ref for ref in changed if inside.get(ref) in (start.get(ref), theirs.get(ref))}
    is_head_free = is_head_free and (head_of(host) in free or inside.get(head_of(host)) == theirs.get(head_of(host)))
    if not is_head_free:
        free.discard(head_of(files))

    def updated(refs: dict[str, str]) -> dict[str, str]:
        return {r: id_ for r, id_ in refs.items() if r not in free} | {r: theirs[r] for r in free & theirs.keys()}

    def write(name: str, content: bytes) -> None:
        durable.replace(name, content, sync=False, dir_fd=view.folder(top))

    write("packed-refs", os.fsencode(_packed(updated(inside))))
    for ref in free & files.keys():
        parent, name = view.at(f"{top}/{ref}")
        os.unlink(name, dir_fd=parent)
    if is_head_free:
        write("HEAD", os.fsencode(host["HEAD"]))
        if tips(host).get("HEAD") != baseline.head and os.path.exists(index):
            remove("index", view.folder(top))
            copy_file((None, index), (view.folder(top), "index"))
    return _with_refs(baseline, updated(start), host["HEAD"] if is_head_free else baseline.refs["HEAD"])


def _add_packs(folder: str, history: HistoryView, baseline: GitBaseline) -> None:
    """Put the new packs among those that the command sees. An index comes last, since git looks for those."""
    unlinked = (index for index in history.shared if index not in baseline.view.shared)
    copied = [index.removesuffix(".idx") + ending for index in unlinked for ending in (".pack", ".idx")]
    for path in copied:
        copy_file((None, path), (None, f"{folder}/{name_of(path)}"))
    for name in sorted(os.listdir(folder), key=lambda name: name.endswith(".idx")):
        if not os.path.exists(f"{baseline.packs}/{name}"):
            os.rename(f"{folder}/{name}", f"{baseline.packs}/{name}")


def _named(files: RefFiles) -> dict[str, str]:
    return {ref: id_ for ref, id_ in tips(files).items() if ref.startswith("refs/")}


def _shared(files: RefFiles) -> tuple[str, dict[str, str]]:
    return head_of(files), {ref: id_ for ref, id_ in tips(files).items() if ref.startswith(_SHARED)}


def _packed(refs: Mapping[str, str]) -> str:
    return "".join(f"{id_} {ref}\n" for ref, id_ in sorted(refs.items()))


def _with_refs(baseline: GitBaseline, refs: Mapping[str, str], head: str) -> GitBaseline:
    stashes = {name: text for name, text in baseline.refs.items() if name == STASHES}
    files = {"HEAD": head, "packed-refs": _packed(refs), **stashes}
    return replace(baseline, refs=files, head=tips(files).get("HEAD"))
