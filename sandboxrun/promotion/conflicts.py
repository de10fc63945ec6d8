"""Comparing a run's changes with the repository as it is now."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry, entry_of
from sandboxrun.judge.findings import Finding
from sandboxrun.promotion.journal import FILES, PromotionSite, is_same_stamp, restored, stamp, walk
from sandboxrun.promotion.volumes import is_same_mode

CHANGED = "changed in the repository meanwhile"
CREATED = "created in the repository meanwhile"
DELETED = "deleted from the repository meanwhile"
_NEW_INSIDE = "is new in a folder that would be removed"
_PARENT_GONE = "its folder was removed or replaced meanwhile"


class Conflict(SandboxrunError):
    """The error for changes that would overwrite someone's work."""

    exit_code = 122

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        more = f" (and {len(self.findings) - 1} more)" if len(self.findings) > 1 else ""
        super().__init__(
            f"conflict at {self.findings[0].path or '.git'!r}{more}: {self.findings[0].message}",
            "nothing was changed; compare the two versions with `sandboxrun diff`",
        )


class ConflictFinder:
    """Compares changes, given in tree order. `effects` is what landing would do if every conflict were overridden."""

    def __init__(
        self, site: PromotionSite, repo: Tree, changes: Sequence[Change], granted: Mapping[str, os.stat_result]
    ) -> None:
        self.findings: list[Finding] = []
        self.effects: dict[str, Change] = {}
        self.found: dict[str, os.stat_result] = {}  # the status of what each effect replaces
        self._site = site
        self._repo = repo
        self._granted = granted  # the status that paths had before we gave their owner access
        self._named = {change.path for change in changes}
        self._restored = restored(site.run)
        self._folders = {""}  # those that exist or will be made
        self._new_folders: set[str] = set()

    def add(self, change: Change) -> None:
        path, after = change.path, change.after
        is_in_new_folder = parent_of(path) in self._new_folders
        status = None if is_in_new_folder else self._granted.get(path) or self._repo.stat(path)
        expected = not change.stale and self._is_as_before(change, status)
        if not expected and self._is_as_after(change, status):
            return
        if status is None and after and not self._ensure_folder(parent_of(path)):
            self.findings.append(conflict(path, _PARENT_GONE))
        elif not expected:
            reason = DELETED if status is None else CHANGED if change.before else CREATED
            self.findings.append(conflict(path, reason))
        self._add_effect(change if expected else Change(path, self._entry(path, status), after), status)
        if _is_folder(status) and not (after and after.kind == "dir"):
            self._clear_folder(path, report=change.before is not None and change.before.kind == "dir")

    def _add_effect(self, effect: Change, status: os.stat_result | None) -> None:
        self.effects[effect.path] = effect
        if status:
            self.found[effect.path] = status
        if effect.after and effect.after.kind == "dir":
            self._folders.add(effect.path)
            if not _is_folder(status):
                self._new_folders.add(effect.path)

    def _ensure_folder(self, path: str) -> bool:
        """Tell whether the folder exists or a change makes it. If not, plan to make it with the mode the run saw."""
        if path in self._folders:
            return path in self._named or path not in self._new_folders
        status = self._repo.stat(path)
        if _is_folder(status):
            self._folders.add(path)
            return True
        self._ensure_folder(parent_of(path))
        with Tree(self._site.run) as run:
            staged = run.stat(f"{FILES}/{path}")
        folder = Entry("dir", staged.st_mode & 0o777 if staged else 0o700)
        self._add_effect(Change(path, self._entry(path, status), folder), status)
        return False

    def _clear_folder(self, folder: str, *, report: bool) -> None:
        """Plan to delete whatever is in the folder and is not named by a change."""
        for path in sorted(f"{folder}/{name}" for name in self._repo.names(folder)):
            if path not in self._named:
                if report:
                    self.findings.append(conflict(path, _NEW_INSIDE))
                for member, status in walk(self._repo, path):
                    self._add_effect(Change(path + member, self._entry(path + member, status), None), status)

    def _entry(self, path: str, status: os.stat_result | None) -> Entry | None:
        if status is None:
            return None
        return entry_of(status, self._repo.readlink(path) if stat.S_ISLNK(status.st_mode) else "")

    def _is_as_before(self, change: Change, status: os.stat_result | None) -> bool:
        before = change.before
        if before and status and before.kind != "dir":
            if before.ctime_ns == status.st_ctime_ns and before.inode == status.st_ino:
                return True
            ctime, mark = self._restored.get(change.path, (None, None))
            if ctime == before.ctime_ns and is_same_stamp(self._repo, stamp(status), mark):
                return True
        return self._matches(change.path, status, before)

    def _is_as_after(self, change: Change, status: os.stat_result | None) -> bool:
        before, after = change.before, change.after
        if after and after.kind == "dir" and not (before and before.kind == "dir"):
            return _is_folder(status)  # any folder will do for a new one
        return self._matches(change.path, status, after)

    def _matches(self, path: str, status: os.stat_result | None, entry: Entry | None) -> bool:
        if status is None or entry is None:
            return status is None and entry is None
        now = entry_of(status)
        if now.kind != entry.kind:
            return False
        if now.kind == "symlink":
            return self._repo.readlink(path) == entry.content
        if not is_same_mode(self._repo, status.st_mode, entry.mode):
            return False
        if now.kind != "file":
            return True
        return now.size == entry.size and bool(entry.content) and self._repo.digest(path) == entry.content


def conflict(path: str, message: str) -> Finding:
    return Finding("builtin.conflict", "refuse", message, path)


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)
