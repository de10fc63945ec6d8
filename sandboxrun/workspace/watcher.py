"""Watching with inotify what the command touches, including what it later undoes. This can only add findings."""

import os
import threading
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from sandboxrun.errors import HostError
from sandboxrun.fs import clock
from sandboxrun.fs.paths import is_within, join, name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Touch
from sandboxrun.judge.paths import PathJudge, judge_touches
from sandboxrun.judge.rules import Rules
from sandboxrun.linux import inotify
from sandboxrun.linux.loop import Loop
from sandboxrun.secrets.files import is_secret_name
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

# Where the policy allows every write, only short-lived files with a secret's name matter, so few folders are watched.
_MAX_UNRESTRICTED = 300
_MAX_TOUCHES = 1_000_000
_WATCH_FLAGS = inotify.IN_ONLYDIR | inotify.IN_DONT_FOLLOW | inotify.IN_EXCL_UNLINK
_NAME_EVENTS = _WATCH_FLAGS | inotify.IN_CREATE | inotify.IN_DELETE | inotify.IN_MOVED_FROM | inotify.IN_MOVED_TO
_ALL_EVENTS = _NAME_EVENTS | inotify.IN_MODIFY | inotify.IN_ATTRIB
_BATCH_SECONDS = 0.01
_REPORT_DELAY_SECONDS = 0.15  # long enough for a temporary file to be renamed onto its target
_MAX_REPORTED = 20


class Watcher:
    def __init__(self, view: int, survey: Survey, rules: Rules, masked: Collection[str]) -> None:
        """Watch the command's tree, on which `view` is open. The paths in its events have their links resolved."""
        self._view, self._survey, self._rules = view, survey, rules
        self._masked = masked
        try:
            self._inotify = inotify.Inotify()
        except OSError as error:
            hint = "end some programs that watch files, or run fewer at once (fs.inotify.max_user_instances)"
            raise HostError(f"cannot watch the workspace: {error.strerror}", hint) from None
        self._folders: dict[int, str] = {}
        self._unrestricted: set[int] = set()
        self._moves: dict[int, str] = {}
        self.touches: dict[str, Touch] = {}
        self._attributes: set[str] = set()
        self._at_start: dict[str, set[str]] = {}
        self._budget = _MAX_UNRESTRICTED  # how many more unrestricted folders may be watched
        self.recent: list[str] = []
        self.lost_events = False
        self.pardoned: set[str] = set()  # paths that the agent has been told to put back
        self.lock = threading.RLock()  # a live run's landings are made on another thread
        self._is_ours = False
        is_unrestricted = not rules.restricts("")
        for folder in survey.folders:
            if is_unrestricted and not self._budget:
                break
            self.watch(folder)
        self._budget = _MAX_UNRESTRICTED  # as many again for the folders that the command makes

    def fileno(self) -> int:
        return self._inotify.fd

    def close(self) -> None:
        self._inotify.close()

    def wants(self, folder: str) -> bool:
        return not _is_litter(folder) and (self._budget > 0 or self._rules.restricts(folder))

    def watch(self, folder: str) -> bool:
        """Watch a folder if that is wanted, and tell whether it is watched. Any thread may call this."""
        if not self.wants(folder):
            return False
        is_restricted = self._rules.restricts(folder)
        mask = _ALL_EVENTS if is_restricted else _NAME_EVENTS
        try:
            watch = self._inotify.add_watch(f"/proc/self/fd/{self._view}/{folder}/.", mask)
        except OSError:
            self.lost_events = self.lost_events or os.access(folder or ".", os.R_OK, dir_fd=self._view)
            return False
        self._budget -= not is_restricted and watch not in self._folders
        self._folders[watch] = folder
        if is_restricted:
            self._unrestricted.discard(watch)
        else:
            self._unrestricted.add(watch)
        return True

    def unwatch(self, folders: Container[str]) -> None:
        """Stop watching these folders. A watch keeps an overlay from seeing that a folder has moved on the host."""
        with self.lock:
            self.drain()
            for watch in [watch for watch, folder in self._folders.items() if folder in folders]:
                with suppress(OSError):  # the watch went with its folder
                    self._inotify.remove_watch(watch)
                del self._folders[watch]

    def drain(self) -> None:
        with self.lock:
            for event in self._inotify.pending():
                if event.mask & inotify.IN_Q_OVERFLOW or len(self.touches) > _MAX_TOUCHES:
                    self.lost_events = True
                elif event.name and event.watch in self._folders:
                    self._handle(event, join(self._folders[event.watch], event.name))

    @contextmanager
    def own_writes(self) -> Iterator[None]:
        """Record nothing that happens during the block. The command must be paused."""
        with self.lock:
            self.drain()
            self._is_ours = True
            try:
                yield
            finally:
                self.drain()
                self._is_ours = False
                self._at_start.clear()

    def forget(self, touches: Iterable[Touch]) -> None:
        """Drop the touches that a landing has passed, and the pardoned ones."""
        with self.lock:
            passed = {touch.path for touch in touches if self.touches.get(touch.path) is touch}
            self.touches = {p: t for p, t in self.touches.items() if p not in passed and not self._is_pardoned(t)}
            self._attributes -= passed | self.pardoned
            self.pardoned.clear()
            self._at_start.clear()

    def _is_pardoned(self, touch: Touch) -> bool:
        return touch.path in self.pardoned or (touch.is_new and touch.moved_to in self.pardoned)

    def _handle(self, event: inotify.Event, path: str) -> None:
        is_dir = bool(event.mask & inotify.IN_ISDIR)
        is_ordinary = event.watch in self._unrestricted and event.mask & inotify.IN_CREATE and not is_dir
        if is_ordinary and not is_secret_name(name_of(path)):
            return  # if it stays the scan finds it, and if it goes there is another event
        if event.mask & inotify.IN_ATTRIB:
            self._attributes.update(() if self._is_ours else [path])
            return
        if event.mask & inotify.IN_MOVED_FROM:
            self._moves[event.cookie] = path
            self._record(path, is_dir, moved_to="")
            return
        if event.mask & inotify.IN_MOVED_TO and (origin := self._moves.pop(event.cookie, None)):
            self._record(origin, is_dir, moved_to=path)
        if not (event.mask & inotify.IN_MODIFY and path in self.touches):
            self._record(path, is_dir)
        if is_dir and event.mask & (inotify.IN_CREATE | inotify.IN_MOVED_TO):
            self.watch_tree(path)

    def watch_tree(self, top: str) -> None:
        """Watch a folder and all below it. Watching a folder again updates its path, which a move requires."""
        pending = [top]
        for folder in pending:
            if self.watch(folder):
                # The running command may remove, replace or lock the folder at any moment, and often does.
                with suppress(OSError), os.scandir(f"/proc/self/fd/{self._view}/{folder}") as entries:
                    pending += [join(folder, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]

    def _record(self, path: str, is_dir: bool, moved_to: str | None = None) -> None:
        if self._is_ours or builtin.MOVING in path or any(is_within(path, top) for top in self._masked):
            return  # we made this change, not the command
        folder, _, name = path.rpartition("/")
        if folder not in self._at_start:
            self._at_start[folder] = set(self._survey.names(folder))
        if path not in self.touches:
            self.recent.append(path)
        self.touches[path] = Touch(path, is_dir, name not in self._at_start[folder], moved_to)

    def virtualenvs(self) -> frozenset[str]:
        """Return the new folders at the top that have become virtualenvs so far."""
        folders = (path for path, touch in self.touches.items() if touch.is_dir and touch.is_new and "/" not in path)
        return frozenset(f for f in folders if os.access(f"{f}/{builtin.VIRTUALENV_MARK}", os.F_OK, dir_fd=self._view))

    def collect(self) -> tuple[Touch, ...]:
        """Return every touch that counts. Call this while the command is paused, or once it has ended."""
        with self.lock:
            self.drain()
            for path in self._attributes.difference(self.touches):
                # The kernel reports `chmod` and `touch` alike. Only the first counts, and it leaves the mtime alone.
                with suppress(OSError):  # a later move or chmod of its folder can put the path out of reach
                    status = os.stat(path, dir_fd=self._view, follow_symlinks=False)
                    if not clock.is_after(status.st_mtime_ns, self._survey.started):
                        self._record(path, path in self._survey.folders)
            return tuple(touch for touch in self.touches.values() if not self._is_pardoned(touch))


class TouchReporter:
    """A reporter that notifies the caller of each forbidden touch while the command still runs."""

    def __init__(
        self,
        repository: Repository,
        watcher: Watcher,
        loop: Loop,
        unreported: Collection[str],
        remember: Callable[[Touch], None],
    ) -> None:
        """Files with a name in `unreported` are passed over, since only their final content can decide about them."""
        self._repository, self._watcher, self._loop = repository, watcher, loop
        self._unreported, self._remember = unreported, remember
        self._reported = 0
        self._is_due = False
        loop.in_batches(watcher.fileno(), self._drain, _BATCH_SECONDS)

    def _drain(self) -> None:
        self._watcher.drain()
        if self._watcher.recent and not self._is_due and self._reported < _MAX_REPORTED:
            self._is_due = True
            batch, self._watcher.recent = self._watcher.recent, []
            self._loop.after(_REPORT_DELAY_SECONDS, lambda: self._report(batch))

    def _report(self, batch: list[str]) -> None:
        self._watcher.drain()
        with self._watcher.lock:
            touches, virtualenvs = dict(self._watcher.touches), self._watcher.virtualenvs()
        batch = [path for path in batch if path not in self._watcher.pardoned]
        recent = [touches[path] for path in batch if path in touches and name_of(path) not in self._unreported]
        with Tree(self._repository.path) as tree:
            facts = self._repository.facts(tree, {touch.path: touch.is_dir for touch in recent})
            paths = PathJudge(self._repository.rules, facts, virtualenvs)
            for finding in islice(judge_touches(paths, recent, touches), _MAX_REPORTED - self._reported):
                self._reported += 1
                self._remember(touches[str(finding.path)])
                self._repository.caller.notify(finding)
        self._is_due = False
        self._drain()


def _is_litter(folder: str) -> bool:
    names = folder.split("/")
    is_installed = "site-packages" in names[:-1] or not builtin.LITTER.isdisjoint(names)
    return is_installed or ".git" in names or builtin.is_too_deep(folder)
