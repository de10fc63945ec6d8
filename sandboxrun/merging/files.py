"""Merging the files of a run one by one, as far as git would."""

import os
import re
import stat
from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.host import trusted_program
from sandboxrun.fs.paths import name_of, relative_to
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.judge.changes import Change, Entry, entry_of
from sandboxrun.linux.libc import write_all
from sandboxrun.merging.bases import base_of, keep_bases
from sandboxrun.merging.result import OVERLAP, Merge
from sandboxrun.promotion.journal import restored, stamp
from sandboxrun.promotion.swaps import make_parents
from sandboxrun.repo.git import nearest_checkout
from sandboxrun.repo.merge_file import MergedText, Versions, merge_text
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.credentials import masked
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.snapshot import MAX_BASE_BYTES

_NO_BASE = "and the version that the run started from is not known"
_TOO_LARGE = f"and only files of up to {MAX_BASE_BYTES >> 20} MiB are merged"


class _CannotMerge(Exception):
    """The message says why, as the end of a sentence about the user's change."""


class FileMerger(Struct):
    repository: Repository
    run: RunFolder
    repo: Tree
    result: Merge
    markers: bool  # whether to mark conflicts in the text, instead of leaving such files alone

    def merge_all(self, changes: Sequence[Change]) -> None:
        """Merge these changes, whose files the user has changed too, and record the outcomes in `result`."""
        result, run, replaced = self.result, self.run, dict[str, Change]()
        keep_bases(self.repository, run, changes)
        put_back = restored(run.folder)
        for change in changes:
            path = change.path
            try:
                status = self.repo.stat(path)
                if not status or not stat.S_ISREG(status.st_mode) or self.repository.survey.is_hidden(path):
                    continue
                # Our own undo gives a file a new ctime, which is no change by the user.
                ctime = put_back[path][0] if path in put_back and put_back[path][1] == stamp(status) else None
                first = result.change_set.changed_first.get(path)
                base = base_of(run, path)
                is_known = first in (None, status.st_ctime_ns, ctime)
                replaced[path] = self._merge(change, entry_of(status), base if is_known else None)
            except (_CannotMerge, PermissionError) as reason:
                log.debug(f"did not merge {path}")
                result.unmerged[path] = str(reason) if isinstance(reason, _CannotMerge) else ""
                result.bases += [Change(path, None, base)] if (base := base_of(run, path)) else []
        result.own = {change.path: self._with_digest(change) for change in changes if change.path in replaced}
        changes = tuple(replaced.get(change.path, change) for change in result.change_set.changes)
        result.change_set = replace(result.change_set, changes=changes)

    def _merge(self, change: Change, host: Entry, base: Entry | None) -> Change:
        """Return the change that takes the user's present file to the merged one."""
        path, after = change.path, change.after
        if self.repository.policy.write.merge.value == "off" and not self.markers:
            raise _CannotMerge
        if max(host.size, after.size if after else 0) > MAX_BASE_BYTES:
            raise _CannotMerge(_TOO_LARGE)
        if not (base or self.markers):
            raise _CannotMerge(_NO_BASE if change.before and after else "")
        old, mine = _read(self.run.bases, path) if base else b"", _read(self.repo.root, path)
        before = replace(host, content=sha256(mine).hexdigest())
        if base and old == mine and (after or not (base.mode ^ host.mode) & 0o100):  # the content is as the run saw it
            return Change(path, before, after and replace(after, mode=_merged_mode(base.mode, host.mode, after.mode)))
        if not after:
            raise _CannotMerge
        own = _read(self.run.files, path)
        if after.content not in ("", sha256(own).hexdigest()):
            raise _CannotMerge  # it was altered after the run, which the evaluation reports
        content = mine if own == mine or (base and own == old) else self._merge_text(path, Versions(old, mine, own))
        mode = _merged_mode(base.mode, host.mode, after.mode) if base else host.mode
        self._replace_own(path, content)
        self.result.merged += [path] if own != mine else []
        return Change(path, before, Entry("file", mode, len(content), sha256(content).hexdigest()))

    def _merge_text(self, path: str, versions: Versions) -> bytes:
        repository = self.repository
        git = trusted_program("git", repository.caller.environ, repository.path)
        if not git:
            raise _CannotMerge("and merging needs git")
        driver, encoding = self._attributes(path)
        union = driver == "union" or bool(repository.rules.union.match(path))
        merged = None if driver == "binary" else merge_text(git, versions, self.run.id, union=union, encoding=encoding)
        if not merged:
            raise _CannotMerge("and git would not merge it as text")
        if merged.has_markers and not self.markers:
            raise _CannotMerge(OVERLAP)
        if merged.has_markers and path in repository.survey.masked and _marks_a_credential(path, versions, merged):
            raise _CannotMerge("around a credential, which markers may not show")
        self.result.marked += [path] if merged.has_markers else []
        return merged.content

    def _attributes(self, path: str) -> tuple[str, str | None]:
        """Return a file's merge driver and encoding. A driver of the user's own counts as binary, since we run none."""
        if not (checkout := nearest_checkout(self.repository.checkouts, path)):
            return "text", None
        own = relative_to(path, checkout.path)
        values = checkout.attributes([own], "merge", "working-tree-encoding", with_unset=True).get(own, {})
        driver = values.get("merge", "text")
        is_binary = driver == "unset" or f"merge.{driver}.driver" in dict(checkout.config)
        return "binary" if is_binary else driver, values.get("working-tree-encoding")

    def _replace_own(self, path: str, content: bytes) -> None:
        os.makedirs(self.run.unmerged, 0o700, exist_ok=True)
        with Tree(self.run.folder) as folder, Tree(self.run.files) as files:
            kept, (parent, name) = f"{name_of(self.run.unmerged)}/{path}", files.at(path)
            with Barrier() as barrier:  # it is about to be the only copy
                make_parents(folder, kept, barrier)
                os.link(name, name, src_dir_fd=parent, dst_dir_fd=folder.at(kept)[0], follow_symlinks=False)
                barrier.file(folder, kept)
            with opened("merged", NEW_FILE, scratch := folder.folder(name_of(self.run.scratch))) as fd:
                write_all(fd, content)
            os.rename("merged", name, src_dir_fd=scratch, dst_dir_fd=parent)

    def _with_digest(self, change: Change) -> Change:
        if not change.after or change.after.content:
            return change
        is_replaced = os.path.lexists(f"{self.run.unmerged}/{change.path}")
        content = _read(self.run.unmerged if is_replaced else self.run.files, change.path)
        return replace(change, after=replace(change.after, content=sha256(content).hexdigest()))


def _read(folder: str, path: str) -> bytes:
    with Tree(folder) as tree:
        if (content := tree.read(path, MAX_BASE_BYTES)) is None:
            raise _CannotMerge
    return content


def _merged_mode(base: int, host: int, run: int) -> int:
    """Keep each permission that both sides have, or that either has added."""
    return (host & run) | (~base & (host | run))


def _marks_a_credential(path: str, versions: Versions, merged: MergedText) -> bool:
    secret = {line for text in (versions.host, versions.run) for line in _masked_lines(path, text)}
    hunks = re.findall(rb"(?ms)^<{7} repository.*?^>{7} run", merged.content)
    return any(not secret.isdisjoint(hunk.splitlines()) for hunk in hunks)


def _masked_lines(path: str, text: bytes) -> set[bytes]:
    return set(text.splitlines()).difference(masked(path, text).splitlines())
