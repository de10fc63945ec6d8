"""Showing a live run what the user changes. Nothing here follows a link, or replaces work that has not landed."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs import clock
from sandboxrun.fs.copying import copy_content
from sandboxrun.fs.paths import is_within_any, join, name_of, parent_of
from sandboxrun.fs.tree import Tree, opened
from sandboxrun.judge.builtin import LITTER, is_git, is_too_deep
from sandboxrun.judge.changes import entry_of
from sandboxrun.linux.libc import closing_fd, write_all
from sandboxrun.linux.mounts import drop_cached_names
from sandboxrun.linux.pausing import paused
from sandboxrun.live.progress import record_steps
from sandboxrun.merging.bases import drop_bases
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.observers import Observers
from sandboxrun.secrets.credentials import masked
from sandboxrun.secrets.files import kind_of
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.snapshot import MAX_BASE_BYTES, copy_if
from sandboxrun.workspace.states import create_entry, entry_at
from sandboxrun.workspace.survey import is_secret
from sandboxrun.workspace.versions import SyncStep

_MAX_BASES = 10_000  # at a time; the others are conflicts if both sides change them in the next turn


class ViewUpdater:
    def __init__(self, repository: Repository, run: RunFolder, observers: Observers) -> None:
        self._repository, self._run, self._observers = repository, run, observers
        self._survey = repository.survey
        self._waiting: set[str] = set()  # changed on the host, and not shown yet
        self._unbased: set[str] = set()  # changed on the host since their bases were taken
        self._shown: dict[str, int] = {}  # the ctime of the user's file that we last wrote to each path
        self.new_folders: set[str] = set()  # those that an overlay may come to see as another inode

    def update(self, changed: Iterable[str], *, rebase: bool) -> None:
        """Show the changes at and below these paths. With `rebase`, they become the version that edits build on."""
        with ExitStack() as stack:
            roots = (self._survey.repo, f"/proc/self/fd/{self._observers.sandbox.view}", self._run.files)
            self._repo, self._view, self._files = (stack.enter_context(Tree(root)) for root in roots)
            news = [path for path in self._below(changed) if self._is_news(path)]
            if news:
                self._refresh(news)
            self._waiting.update(news)
            self._unbased.update(news)
            self._waiting = {path for path in self._waiting if self._attempt(self._differs, path)}
            due = [path for path in self._waiting if self._attempt(partial(self._may_write, rebase=rebase), path)]
            if due:
                self._write_all(due, rebase)
            if rebase and self._unbased:
                self._rebase()

    def _attempt(self, step: Callable[[str], bool], path: str) -> bool:
        with log.best_effort(f"update {path} in the workspace"):  # either side may have locked or removed a folder
            return step(path)
        return False

    def _below(self, tops: Iterable[str]) -> list[str]:
        """List these paths and everything below them, including what the user has deleted since the survey.

        Secrets, caches and git's own folders are left out.
        """
        paths = {path: None for path in tops if self._is_shared(path)}
        pending = list(paths)
        for path in pending:
            with suppress(PermissionError):
                for child in (join(path, name) for name in {*self._repo.names(path), *self._survey.names(path)}):
                    if child not in paths and self._is_shared(child):
                        paths[child] = None
                        pending.append(child)
        return [path for path in paths if path]

    def _is_shared(self, path: str) -> bool:
        names = path.split("/")
        if is_too_deep(path) or not LITTER.isdisjoint(names) or any(map(is_git, names)) or ".sandboxrun-" in path:
            return False
        is_linked = is_within_any(path, *self._observers.workspace.shared)
        return not (is_linked or self._survey.is_hidden(path) or self._observers.host.is_secret(path))

    def _is_news(self, path: str) -> bool:
        """Tell whether an event for this path came from the user, and not from one of our own landings."""
        status, survey = self._repo.stat(path), self._survey
        if not status:
            is_shown = path in self._unbased or name_of(path) in survey.names(parent_of(path))
            return is_shown or survey.synced.ctimes.get(path) != -1
        if stat.S_ISDIR(status.st_mode):
            known = survey.folders.get(path)
            return not known or known[0] != status.st_ino or not _is_same_mode(known[2], status.st_mode)
        return status.st_ctime_ns != survey.synced.ctimes.get(path)

    def _refresh(self, news: list[str]) -> None:
        observers = self._observers
        if observers.sandbox.picked is None:
            return
        self._view.forget()
        gone = {path for path in news if path in self._survey.folders and not self._repo.is_folder(path)}
        with paused(observers.sandbox.pid) if gone or observers.host.has_uncovered_secrets() else nullcontext():
            observers.watcher.unwatch(gone)
            for folder in gone:
                self._attempt(self._drop_whiteouts, folder)
            drop_cached_names(observers.sandbox.picked)
            observers.host.hide_again()
            self.new_folders.update(gone, (path for path in news if self._repo.is_folder(path)))
            self.new_folders = {folder for folder in self.new_folders if observers.watcher.watch(folder)}

    def _drop_whiteouts(self, folder: str) -> bool:
        """Remove the whiteouts that cover nothing now. An overlay would list them, and keep their folder."""
        for name in self._files.names(folder):
            if (status := self._files.stat(f"{folder}/{name}")) and stat.S_ISCHR(status.st_mode):
                os.unlink(name, dir_fd=self._files.folder(folder))
        return True

    def _differs(self, path: str) -> bool:
        host, shown = self._repo.stat(path), self._view.stat(path)
        if not (host and shown) or stat.S_IFMT(host.st_mode) != stat.S_IFMT(shown.st_mode):
            return bool(host or shown)
        if stat.S_ISDIR(host.st_mode):
            return not _is_same_mode(host.st_mode, shown.st_mode)
        known = (shown.st_ctime_ns, self._shown.get(path), self._survey.synced.ctimes.get(path))
        return host.st_ctime_ns not in known

    def _may_write(self, path: str, *, rebase: bool) -> bool:
        """Tell whether the user's version of a path may be written into the workspace now.

        A file in `write.union` must always equal its stored base, so it is written only when the base changes too.
        """
        return (rebase or path not in self._observers.union) and not self._is_pending(path)

    def _is_pending(self, path: str) -> bool:
        """Tell whether the command has changed a path in a way that has not landed."""
        survey, workspace = self._survey, self._observers.workspace
        status, existed = self._files.stat(path), name_of(path) in survey.names(parent_of(path))
        if status and stat.S_ISDIR(status.st_mode):
            return path not in survey.folders or not _is_same_mode(survey.folders[path][2], status.st_mode)
        if not status or stat.S_ISCHR(status.st_mode):  # a whiteout
            is_covered = status or workspace.kind == "copy" or survey.synced.in_step.get(path) or self._repo.stat(path)
            return bool(existed and is_covered and not self._view.stat(path))
        if path in survey.synced.in_step or workspace.kind == "overlay":
            return not survey.synced.is_in_step(path, status)
        return not existed or clock.is_after(status.st_ctime_ns, workspace.ready)

    def _write_all(self, paths: list[str], rebase: bool) -> None:
        order = sorted(paths, key=lambda path: path.replace("/", "\0"))
        with paused(self._observers.sandbox.pid), self._observers.watcher.own_writes():
            due = [path for path in order if self._attempt(partial(self._may_write, rebase=rebase), path)]
            cleared = [path for path in reversed(due) if self._attempt(self._clear, path)]
            done = [path for path in reversed(cleared) if self._attempt(self._write, path)]
            steps = [self._step(path) for path in reversed(cleared)]  # a write that failed is not the command's either
            record_steps(self._repository, self._run, steps)
            clock.stamp(self._run.scratch)  # so that the command's next write gets another ctime
        self._waiting.difference_update(done)

    def _clear(self, path: str) -> bool:
        """Remove from the workspace what is in the way of the user's version, and tell whether that may be shown.

        A regular file stays, to be rewritten in place, so that the command's open descriptors still lead to it.
        """
        host, shown = self._repo.stat(path), self._view.stat(path)
        if host and not self._may_show(path, host):
            return False
        if host and shown and stat.S_ISDIR(host.st_mode) and stat.S_ISDIR(shown.st_mode):
            return True
        is_plain = shown and stat.S_ISREG(shown.st_mode) and shown.st_nlink == 1 and shown.st_mode & stat.S_IWUSR
        if shown and not (is_plain and host and stat.S_ISREG(host.st_mode)):
            parent, name = self._view.at(path)
            (os.rmdir if stat.S_ISDIR(shown.st_mode) else os.unlink)(name, dir_fd=parent)
        return True

    def _may_show(self, path: str, host: os.stat_result) -> bool:
        if stat.S_ISREG(host.st_mode):
            os.close(self._repo.open(path))  # if we may not read it, this fails before the workspace is altered
        if stat.S_ISREG(host.st_mode) and path in self._survey.masked:
            return True
        is_ordinary = entry_of(host).kind != "special" and (stat.S_ISDIR(host.st_mode) or host.st_nlink == 1)
        if not is_ordinary or self._observers.host.is_secret(path):
            return False
        is_harmless = path in self._observers.host.harmless
        return is_harmless or not is_secret(self._repo, self._repository.rules, path, stat.S_ISREG(host.st_mode))

    def _write(self, path: str) -> bool:
        if not (host := entry_at(self._repo, path)):
            return True
        parent, name = self._view.at(path)
        if host.kind == "file":
            self._write_file(path, host.mode, parent, name)
        else:
            create_entry(self._repo, path, host, parent, name)
        if host.kind == "dir":
            os.fchmod(self._view.folder(path), host.mode | 0o700)
        self._shown[path] = host.ctime_ns
        return True

    def _write_file(self, path: str, mode: int, parent: int, name: str) -> None:
        with opened(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, parent) as target:
            if kind_of(path) == "settings" and not self._repository.rules.is_revealed(path):
                write_all(target, masked(path, self._repo.read(path, MAX_BASE_BYTES) or b""))
            else:
                with closing_fd(self._repo.open(path)) as source:
                    copy_content(source, target, os.fstat(source))
            os.fchmod(target, mode)

    def _step(self, path: str) -> SyncStep:
        """Describe a path as the command sees it now."""
        host, shown, own = self._repo.stat(path), self._view.stat(path), self._files.stat(path)
        if not shown:
            return SyncStep(path, False)
        if stat.S_ISDIR(shown.st_mode):
            folder = (host.st_ino if host else 0, stat.S_IMODE(shown.st_mode))
            return SyncStep(path, True, folder=folder, is_written=bool(own))
        digest = self._files.digest(path) if own and stat.S_ISREG(own.st_mode) and own.st_mode & 0o400 else ""
        return SyncStep(path, True, own and (own.st_ino, own.st_ctime_ns, digest))

    def _rebase(self) -> None:
        """Take the user's version as the base of each path that shows it and has no change of the command's."""
        steps: list[SyncStep] = []

        def add(path: str) -> bool:
            host, step = self._repo.stat(path), self._step(path)
            # The command is running, so it may have written the path while we looked.
            if self._differs(path) or self._is_pending(path):
                return False
            steps.append(replace(step, ctime=host.st_ctime_ns if host else -1))
            return True

        self._unbased = {path for path in sorted(self._unbased) if not self._attempt(add, path)}
        self.adopt(steps)

    def adopt(self, steps: list[SyncStep]) -> None:
        """Record that these paths equal the user's, and keep those versions as their bases."""
        drop_bases(self._run, (step.path for step in steps))
        with Tree(self._survey.repo) as repo, Tree(self._run.bases) as bases:
            for step in steps[:_MAX_BASES]:
                copy_if(repo, bases, step.path, partial(_has_ctime, step.ctime))
        for step in steps:
            self._observers.order.changed_first.pop(step.path, None)
        record_steps(self._repository, self._run, steps)


def _has_ctime(ctime: int | None, status: os.stat_result) -> bool:
    return status.st_ctime_ns == ctime


def _is_same_mode(one: int, other: int) -> bool:
    """Compare the modes of two folders. The owner's bits do not count, since a workspace needs them all."""
    return not (one ^ other) & 0o077
