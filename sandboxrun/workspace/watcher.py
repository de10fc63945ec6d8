"""Watching with inotify what the command touches, including what it later undoes. This can only add findings."""

import errno
import os
import threading
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from sandboxrun.errors import HostError
from sandboxrun.fs import clock
from sandboxrun.fs.paths import is_within_any, join, name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Touch
from sandboxrun.judge.rules import Rules
from sandboxrun.linux import inotify
from sandboxrun.secrets.files import is_secret_name
from sandboxrun.workspace import copy_ups
from sandboxrun.workspace.survey import Survey

# Where the policy allows every write, only short-lived files with a secret's name matter, so few folders are watched.
_MAX_UNRESTRICTED = 300
_MAX_TOUCHES = 1_000_000
_WATCH_FLAGS = inotify.IN_ONLYDIR | inotify.IN_DONT_FOLLOW | inotify.IN_EXCL_UNLINK
_NAME_EVENTS = _WATCH_FLAGS | inotify.IN_CREATE | inotify.IN_DELETE | inotify.IN_MOVED_FROM | inotify.IN_MOVED_TO
_ALL_EVENTS = _NAME_EVENTS | inotify.IN_MODIFY | inotify.IN_ATTRIB


class Watcher:
    def __init__(self, view: int, survey: Survey, rules: Rules, masked: Collection[str], upper: str | None) -> None:
        """Watch the command's tree, on which `view` is open. The paths in its events have their links resolved.

        With `upper`, an overlay's upper layer, most folders are watched only once they appear there.
        """
        self._view, self._survey, self._rules, self._upper = view, survey, rules, upper
        self._masked = masked
        try:
            self._inotify = inotify.Inotify()
        except OSError as error:
            hint = "end some programs that watch files, or run fewer at once (fs.inotify.max_user_instances)"
            raise HostError(f"cannot watch the workspace: {error.strerror}", hint) from None
        self._folders: dict[int, str] = {}
        self._upper_folders: dict[int, str] = {}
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
        for folder in islice(survey.folders, copy_ups.WATCHED_AT_START if upper else None):
            if is_unrestricted and not self._budget:
                break
            self.watch(folder)
        with self.own_writes():
            self._follow_upper("")
        self._budget = _MAX_UNRESTRICTED  # as many again for the folders that the command makes

    def fileno(self) -> int:
        return self._inotify.fd

    def close(self) -> None:
        self._inotify.close()

    def watch(self, folder: str) -> bool:
        """Watch a folder if that is wanted, and tell whether it is watched. Any thread may call this."""
        is_restricted = self._rules.restricts(folder)
        if _is_litter(folder) or not (is_restricted or self._budget > 0):
            return False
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
                elif event.mask & inotify.IN_ISDIR and event.watch in self._upper_folders:
                    self._follow_upper(join(self._upper_folders[event.watch], event.name))

    def _follow_upper(self, top: str) -> None:
        """Watch a folder that has appeared in the upper layer and all below it there, and record what they hold."""
        if not self._upper:
            return
        pending = [top]
        with Tree(self._upper) as upper, Tree(self._survey.repo) as repo:
            for folder in pending:
                if _is_litter(folder) or not self._rules.restricts(folder):
                    continue
                try:
                    place, watched = f"/proc/self/fd/{upper.folder(folder)}", len(self._folders)
                    self._upper_folders[self._inotify.add_watch(place, copy_ups.EVENTS)] = folder
                    if self.watch(folder) and len(self._folders) > watched:
                        for path, is_dir in copy_ups.written_in(upper, repo, folder):
                            self._record(path, is_dir)
                    with os.scandir(upper.folder(folder)) as entries:
                        pending += [join(folder, each.name) for each in entries if each.is_dir(follow_symlinks=False)]
                except OSError as error:  # the command may remove, replace or lock the folder at any moment
                    self.lost_events |= error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EMFILE)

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
        if self._is_ours or builtin.MOVING in path or (self._masked and is_within_any(path, *self._masked)):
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


def _is_litter(folder: str) -> bool:
    names = folder.split("/")
    is_installed = "site-packages" in names[:-1] or not builtin.LITTER.isdisjoint(names)
    return is_installed or ".git" in names or builtin.is_too_deep(folder)
