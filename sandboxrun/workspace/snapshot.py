"""Saving what a merge will need of the repository as it was at the start. Git has the rest, so this is little."""

import os
import stat
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import Damaged, SandboxrunError
from sandboxrun.fs import clock, stored
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.durable import locked
from sandboxrun.fs.paths import join
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.rules import Rules
from sandboxrun.repo.state import RunFolder
from sandboxrun.threads import start_thread
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

MAX_BASE_BYTES = 1 << 22  # of one file
_MAX_FILES, _MAX_TOTAL_BYTES = 10_000, 1 << 26


class Snapshot(Struct, frozen=True):
    """What git said of the repository at the start. The uncommitted files are copied beside this record."""

    heads: dict[str, str] = {}  # the commit of each checkout
    dirty: frozenset[str] = frozenset()  # the files that differed from it, including those that were not copied
    finished: int = 0  # see fs.clock


class SnapshotTaker:
    """Copies the uncommitted files on another thread, which holds a lock that `load_snapshot` waits for."""

    def __init__(self, repository: Repository, run: RunFolder) -> None:
        self._repository, self._folder = repository, run.snapshot
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Begin, unless that has been done."""
        if self._thread:
            return
        os.makedirs(f"{self._folder}/files", 0o700)
        with ExitStack() as stack:
            stack.enter_context(locked(self._folder))
            copies = stack.enter_context(Tree(f"{self._folder}/files"))
            self._thread = start_thread("snapshot", partial(self._take, copies, stack.pop_all()))

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _take(self, copies: Tree, held: ExitStack) -> None:
        with held, log.best_effort("save the uncommitted work for merging", OSError, SandboxrunError):
            heads, dirty = _ask_git(self._repository)
            finished = clock.stamp(self._folder)
            _copy_unchanged(self._repository.survey, dirty, copies)
            stored.save(f"{self._folder}/record.json", Snapshot(heads, frozenset(dirty), finished), sync=False)


def load_snapshot(run: RunFolder) -> Snapshot | None:
    with log.best_effort("load the snapshot", FileNotFoundError, Damaged), locked(run.snapshot):
        return stored.load(f"{run.snapshot}/record.json", Snapshot)
    return None


def copy_if(source: Tree, target: Tree, path: str, is_right: Callable[[os.stat_result], bool]) -> bool:
    """Copy a file that can be a base, and tell whether it was still the right version once it had been read."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        status = source.stat(path)
        if status and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BASE_BYTES and is_right(status):
            parent, name = target.at(path, create=True)
            copy_file(source.at(path), (parent, name), status.st_mode & 0o777 | 0o400)
            if (now := source.stat(path)) and is_right(now):
                return True
            remove(name, parent)
    return False


def union_files(survey: Survey, rules: Rules) -> Iterator[str]:
    """Yield the visible files that `write.union` lists."""
    pending = [""] if rules.policy.write.union else []
    for folder in pending:
        for path in (join(folder, name) for name in survey.names(folder)):
            if path in survey.folders:
                pending += [path] if rules.union.leads_through(path) or rules.union.match(path, True) else []
            elif rules.union.match(path) and path not in survey.hidden and path not in survey.masked:
                yield path


def save_union_bases(repository: Repository, run: RunFolder, view: int) -> set[str]:
    """Save each union file exactly as the command will find it, and return the paths."""
    paths = list(union_files(repository.survey, repository.rules))
    if not paths:
        return set()
    os.makedirs(run.bases, 0o700, exist_ok=True)
    with Tree(f"/proc/self/fd/{view}") as shown, Tree(run.bases) as bases:
        return {path for path in paths if bases.stat(path) or copy_if(shown, bases, path, bool)}


class WriteOrder:
    """Notes the files that the host changes before the command writes them. An overlay shows it those changes."""

    def __init__(self, survey: Survey, run: RunFolder) -> None:
        self.changed_first: dict[str, int] = {}
        self._survey, self._run = survey, run

    def note(self, paths: Iterable[str]) -> None:
        with Tree(self._survey.repo) as repo, Tree(self._run.files) as files:
            for path in paths:
                with suppress(PermissionError):  # the command has locked its folder
                    host, written = repo.stat(path), files.stat(path)
                    if written and self._survey.synced.is_in_step(path, written):
                        written = None
                    if host and not (written and written.st_ctime_ns <= host.st_ctime_ns):
                        self.changed_first[path] = host.st_ctime_ns


def with_write_order(
    change_set: ChangeSet, changed_first: Mapping[str, int] | None, exact: Container[str]
) -> ChangeSet:
    """Record which stale files the host changed first. With None, that may be any. `exact` have their base anyway."""
    stale = (change.path for change in change_set.changes if change.stale and change.path not in exact)
    if changed_first is None:
        return replace(change_set, changed_first=dict.fromkeys(stale, 0))
    return replace(change_set, changed_first={path: changed_first[path] for path in stale if path in changed_first})


def _ask_git(repository: Repository) -> tuple[dict[str, str], list[str]]:
    heads, dirty = dict[str, str](), list[str]()
    for checkout in repository.checkouts:
        head, paths = checkout.status()
        heads |= {checkout.path: head} if head else {}
        dirty += [join(checkout.path, path) for path in paths if not path.endswith("/")]  # that is a nested clone
    return heads, dirty


def _copy_unchanged(survey: Survey, paths: list[str], copies: Tree) -> None:
    """Copy the files that the host has not changed since the start. Git lists those that it tracks first."""
    room = _MAX_TOTAL_BYTES

    def is_right(status: os.stat_result) -> bool:
        return status.st_size <= room and not clock.is_after(status.st_ctime_ns, survey.started)

    with Tree(survey.repo) as repo:
        for path in paths[:_MAX_FILES]:
            if not survey.is_hidden(path) and copy_if(repo, copies, path, is_right) and (copy := copies.stat(path)):
                room -= copy.st_size
