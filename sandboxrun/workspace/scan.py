"""Comparing the workspace with the repository once the command has ended. Only what this finds can land."""

import os
import stat
from collections.abc import Container
from operator import attrgetter

from sandboxrun.errors import HostError
from sandboxrun.fs import clock, nfs
from sandboxrun.fs.paths import ancestors, join, name_of
from sandboxrun.fs.tree import Tree, statuses_in
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change, ChangeSet, Entry, entry_of, tree_order
from sandboxrun.judge.findings import Action, Finding
from sandboxrun.judge.rules import Rules
from sandboxrun.linux import parallel
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.live import undo_copy_ups
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.placeholders import with_credentials
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey, is_secret
lazy from sandboxrun.workspace.moves import with_moves

_OPAQUE = "user.overlay.opaque"  # marks a folder that was made anew, so that the lower layers do not show through it
_ctime_of = attrgetter("st_ctime_ns")


def scan(repository: Repository, workspace: Workspace, run: RunFolder, entered: set[str] | None = None) -> ChangeSet:
    """Return what the command changed. This makes the workspace's files readable; the changes keep their real modes.

    The folders in or below which something was written are added to `entered`.
    """
    if not os.path.isdir(repository.path):
        hint = f"change to its new place to see the run; failing that, what the command wrote is in {run.files}"
        raise HostError(f"the repository is no longer at {repository.path}", hint)
    found = compare(repository, workspace)
    if entered is not None:
        entered.update(workspace.copied.keys() - found.untouched)
    return with_moves_and_credentials(repository, run, found)


def compare(repository: Repository, workspace: Workspace, skipped: Container[str] | None = None) -> Comparison:
    """Compare the workspace with the repository.

    With `skipped`, the command is alive: nothing in the workspace is altered, and those folders are not entered.
    """
    survey, rules = repository.survey, repository.rules
    top_mode = os.stat(workspace.files).st_mode & 0o777
    if skipped is None:
        os.chmod(workspace.files, top_mode | 0o700)
    with Tree(workspace.files) as files, Tree(survey.repo) as repo:
        found = Comparison(workspace, survey, rules, files, repo, skipped)
        is_swapped = os.fstat(repo.folder("")).st_ino != survey.folders[""][0]
        found.folder("", replaces=False, on_host=True, swapped=is_swapped)
    if top_mode != survey.top_mode:
        action: Action = "warn" if all(allow.covers("") for allow in rules.allow) else "refuse"
        found.findings.append(Finding("write.allow", action, "a new mode of the top folder, which never lands", "."))
    return found


def with_moves_and_credentials(repository: Repository, run: RunFolder, found: Comparison) -> ChangeSet:
    """Complete the changes, whose new content is in the run's files. No command may be able to write there."""
    change_set = ChangeSet(tuple(sorted(found.changes, key=tree_order)), findings=tuple(found.findings))
    if found.removed_folders:
        change_set = with_moves(repository, run, change_set, found.removed_folders)
    if repository.survey.masked:
        with Tree(run.files) as files:
            change_set = with_credentials(repository.survey, files, change_set)
    return change_set


def _untouched_folders(workspace: Workspace, survey: Survey, top: int) -> set[str]:
    """Return the folders of a copy in and below which nothing was written, so that they need no closer look."""

    def is_touched(folder: str) -> bool:
        statuses = statuses_in(top, folder, workspace.copied[folder], (".", *survey.names(folder)))
        is_known = statuses and folder in survey.folders
        return not is_known or clock.is_after(max(map(_ctime_of, statuses or ())), workspace.ready)

    if workspace.digests:
        return set()
    # After a landing, even a folder that has come back as it was copied can differ from the repository.
    touched = [*parallel.select(is_touched, [*workspace.copied]), *survey.synced.present]
    return workspace.copied.keys() - {*touched, *(above for folder in touched for above in ancestors(folder))}


class Comparison:
    def __init__(
        self,
        workspace: Workspace,
        survey: Survey,
        rules: Rules,
        files: Tree,
        repo: Tree,
        skipped: Container[str] | None,
    ) -> None:
        self.workspace, self.survey, self.rules, self.files, self.repo = workspace, survey, rules, files, repo
        self.changes: list[Change] = []
        self.findings: list[Finding] = []
        self.removed_folders: set[str] = set()  # including those that must stay for their hidden files
        self.same: list[Change] = []  # the files that the command wrote, and that equal the user's
        self.bytes = 0
        self.skipped, self.synced = skipped, survey.synced
        self.untouched = _untouched_folders(workspace, survey, files.folder(""))

    def folder(self, folder: str, *, replaces: bool, on_host: bool, swapped: bool) -> None:
        """Scan a folder. With `replaces`, whatever it lacks was deleted. With `on_host`, the repository has it too.

        With `swapped`, the host replaced or removed the folder during the run.
        """
        fd = self.files.folder(folder)
        is_copy = self.workspace.kind == "copy"
        replaces = replaces or is_copy or (_OPAQUE in os.listxattr(fd) and os.getxattr(fd, _OPAQUE) == b"y")
        is_original = is_copy and self.workspace.copied.get(folder) == os.fstat(fd).st_ino
        at_start = set(self.survey.names(folder))
        names = os.listdir(fd) if is_copy or self.skipped is not None else undo_copy_ups(fd)
        for name in [name for name in names if not nfs.is_remnant(fd, name)]:
            path = join(folder, name)
            if not self.is_within_limits(path):
                continue
            status = os.stat(name, dir_fd=self.files.folder(folder), follow_symlinks=False)
            if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:  # a whiteout
                if name in at_start or path not in self.synced.in_step:
                    self.delete(path, name in at_start, swapped)
            elif path in self.untouched or (self.synced.in_step and self.is_in_step(path, status)):
                continue
            elif stat.S_ISDIR(status.st_mode) and not builtin.is_git(name):
                self.subfolder(path, status, name in at_start, replaces, on_host, swapped)
            elif name == ".git" and name in at_start and path not in self.survey.hidden:
                continue  # this is the scratch .git that we gave the command
            elif not is_original or path in self.synced.in_step or self.was_written(path, status):
                self.file(path, status, name in at_start, on_host, swapped)
        # An overlay makes no whiteout for a landed path in a folder that the command made.
        expected = at_start if replaces else self.synced.present.get(folder, set())
        for name in expected.difference(names):
            self.delete(join(folder, name), True, swapped)

    def is_in_step(self, path: str, status: os.stat_result) -> bool:
        """Tell whether a file is as it was last landed or updated. A write by mmap may show only in its content."""
        if not (self.synced.is_in_step(path, status) and (stamp := self.synced.in_step[path])):
            return False
        is_readable = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IRUSR
        return self.skipped is not None or not is_readable or self.files.digest(path) == stamp[2]

    def was_written(self, path: str, status: os.stat_result) -> bool:
        if clock.is_after(status.st_ctime_ns, self.workspace.ready):
            return True
        return path in self.workspace.digests and self.workspace.digests[path] != self.files.digest(path)

    def subfolder(
        self, path: str, status: os.stat_result, existed: bool, replaces: bool, on_host: bool, swapped: bool
    ) -> None:
        after = self.make_readable(path, status, 0o700)
        before = entry_at(self.repo, path) if on_host else None
        is_there = before is not None and before.kind == "dir"
        if start := self.survey.folders.get(path):
            swapped = swapped or not is_there or (before is not None and before.inode != start[0])
            if after.mode != start[2] & 0o777 and not (is_there and before and before.mode == after.mode):
                is_stale = swapped or (before is not None and before.mode != start[2] & 0o777)
                self.changes.append(Change(path, before, after, is_stale))
        elif not is_there or path in self.survey.hidden:
            self.changes.append(Change(path, before, after, swapped or self.is_stale(path, before, existed)))
        if self.skipped is None or path not in self.skipped:
            self.folder(path, replaces=replaces, on_host=is_there and path not in self.survey.hidden, swapped=swapped)

    def file(self, path: str, status: os.stat_result, existed: bool, on_host: bool, swapped: bool) -> None:
        after = self.make_readable(path, status, 0o400)
        altered = self.workspace.altered.get(path)
        if altered is not None and altered == (self.files.digest(path) if after.kind == "file" else after.content):
            return  # it differs from the repository only as we made it differ
        before = entry_at(self.repo, path) if on_host else None
        self.bytes += after.size
        if self.bytes > builtin.MAX_BYTES:
            self.bytes -= after.size
            self.refuse_at_limit(path, f"takes the changes past the limit of {builtin.MAX_BYTES >> 30} GiB")
            return
        is_hidden = path in self.survey.hidden  # comparing would tell the command whether it guessed the content
        if before and not is_hidden and path not in self.survey.masked and self.is_same(path, before, after):
            self.same += [Change(path, before, after)] if self.skipped is not None else []
            return
        if before and before.kind == "dir" and not is_hidden and not self.delete_content(path, swapped):
            self.findings.append(Finding("builtin.hidden", "refuse", "replaces a folder that holds hidden files", path))
        self.changes.append(Change(path, before, after, swapped or self.is_stale(path, before, existed)))

    def delete(self, path: str, existed: bool, swapped: bool) -> bool:
        """Record the deletion of a path and its content, except hidden files. Tell whether all of it is deleted."""
        if path in self.survey.hidden or builtin.is_git(name_of(path)) or builtin.is_too_deep(path):
            return False
        before = entry_at(self.repo, path)
        if before is None:
            return True
        if not existed and is_secret(self.repo, self.rules, path, before.kind == "file"):
            return False
        if before.kind == "dir":
            self.removed_folders.add(path)
            if not self.delete_content(path, swapped):
                return False
        self.changes.append(Change(path, before, None, swapped or self.is_stale(path, before, existed)))
        return True

    def delete_content(self, folder: str, swapped: bool) -> bool:
        at_start = set(self.survey.names(folder))
        swapped = swapped or self.is_stale(folder, entry_at(self.repo, folder), True)
        gone = [self.delete(f"{folder}/{name}", name in at_start, swapped) for name in self.repo.names(folder)]
        return all(gone)

    def is_stale(self, path: str, before: Entry | None, existed: bool) -> bool:
        if self.synced.ctimes.get(path) == 0:
            return True
        if before is None or not existed:
            return existed or before is not None
        if before.kind == "dir":
            return path not in self.survey.folders or self.survey.folders[path][0] != before.inode
        if path in self.synced.ctimes:
            return before.ctime_ns != self.synced.ctimes[path]
        return clock.is_after(before.ctime_ns, self.survey.started)

    def is_same(self, path: str, before: Entry, after: Entry) -> bool:
        if (before.kind, before.mode, before.size) != (after.kind, after.mode, after.size):
            return False
        if after.kind != "file":
            return after.kind == "symlink" and before.content == after.content
        try:
            return self.repo.digest(path) == self.files.digest(path)
        except PermissionError:  # a file that we cannot compare counts as changed
            return False

    def make_readable(self, path: str, status: os.stat_result, needed: int) -> Entry:
        if stat.S_ISLNK(status.st_mode):
            return entry_of(status, self.files.readlink(path))
        if status.st_mode & needed != needed and self.skipped is None:
            parent, name = self.files.at(path)
            os.chmod(name, status.st_mode & 0o777 | needed, dir_fd=parent)
        return entry_of(status)

    def is_within_limits(self, path: str) -> bool:
        if builtin.is_too_deep(path):
            self.refuse_at_limit(path, builtin.TOO_DEEP)
        elif len(self.changes) < builtin.MAX_CHANGES:
            return True
        else:
            self.refuse_at_limit(path, f"takes the changes past the limit of {builtin.MAX_CHANGES:,} paths")
        return False

    def refuse_at_limit(self, path: str, message: str) -> None:
        if not self.findings or self.findings[-1].message != message:
            self.findings.append(Finding("builtin.limit", "refuse", message, path))
