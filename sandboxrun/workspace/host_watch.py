"""Watching what the host changes during a run. New secrets are hidden at once, and their values are learnt."""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import HostError, SandboxrunError
from sandboxrun.fs import clock, nfs
from sandboxrun.fs.paths import is_within, is_within_any, join, name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.findings import Finding
from sandboxrun.linux import inotify
from sandboxrun.linux.loop import Loop
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.files import kind_of
from sandboxrun.workspace.live import remove_from_view
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey, take_survey

_DELAY_SECONDS = 0.05  # in a large repository, a shorter run is spared the cost of the watches
_BATCH_SECONDS, _POLL_SECONDS, _FILLING_SECONDS = 0.005, 0.2, 2.0
_EVENTS = inotify.IN_ONLYDIR | inotify.IN_DONT_FOLLOW | inotify.IN_CREATE | inotify.IN_MOVED_TO | inotify.IN_MODIFY
_OTHER_EVENTS = inotify.IN_ATTRIB | inotify.IN_DELETE | inotify.IN_MOVED_FROM  # these cannot mean a new secret


class HostWatch:
    def __init__(
        self, repository: Repository, run: RunFolder, workspace: Workspace, view: int, stop: Callable[[Finding], None]
    ) -> None:
        """`view` is open on the command's tree. `stop` ends the command where a secret cannot be hidden."""
        self.masked: set[str] = set()  # the paths that we have taken out of the view
        self._repository, self._run, self._workspace, self._view, self._stop = repository, run, workspace, view, stop
        self._known = repository.survey.private | repository.survey.masked
        self._at_start = frozenset(repository.survey.secrets) | repository.survey.masked
        self._latest = replace(repository.survey, folders=dict(repository.survey.folders))  # a live run alters its own
        self._folder_names: tuple[Survey | None, set[str]] = None, set()
        self._inotify: inotify.Inotify | None = None
        self._watched: dict[int, str] = {}
        self._moves: dict[int, str] = {}  # by cookie, the first half of each rename
        self._renamed: set[str] = set()  # the new names of what was hidden at the start
        self._has_begun = False  # whether it is time to set up the watches
        self._is_watching = False  # whether the watches could be set up
        self._is_complete = False  # whether the events tell of every change
        self._lock = threading.Lock()
        self.on_changes: list[Callable[[set[str]], None]] = []  # are told of the paths that the host has changed
        self.has_missed_changes = False

    def start(self, loop: Loop, then: Callable[[], object] | None, *, always: bool = False) -> None:
        """Begin to watch, unless the workspace is a copy that shares nothing with the host. Call `then` after that."""
        is_needed = always or bool(self._workspace.overlays or self._workspace.shared)

        def begin() -> None:
            if is_needed:
                self._start_events(loop)
            if then:
                then()

        if is_needed:
            with log.best_effort("watch the repository, which is polled instead"):
                self._inotify = inotify.Inotify()
            self._repository.catch_up = self.catch_up
            loop.every(_POLL_SECONDS, self._poll, slowdown=30)
        if self._latest.is_small:
            begin()
        else:
            loop.after(_DELAY_SECONDS, begin)

    def fileno(self) -> int | None:
        return self._inotify.fd if self._inotify else None

    def catch_up(self) -> None:
        """Learn of every secret that exists by now. Any thread may call this, before it judges or forwards anything."""
        with self._lock:
            has_news = self._read_events()
            if has_news or (not self._is_complete and self._latest.is_outdated()):
                self._survey_again()

    def is_secret(self, path: str) -> bool:
        """Tell whether the latest survey hides a path, or has found a credential in a file that had none."""
        latest = self._latest
        return latest.is_hidden(path) or (path in latest.masked and path not in self._repository.survey.masked)

    def has_folder_named(self, name: str) -> bool:
        """Tell whether any folder of the repository has this name, as of the latest survey."""
        if self._folder_names[0] is not (latest := self._latest):
            self._folder_names = latest, {name_of(folder) for folder in latest.folders}
        return name in self._folder_names[1]

    @property
    def harmless(self) -> set[str]:
        return self._latest.harmless

    def has_uncovered_secrets(self) -> bool:
        """Tell whether a new secret is out of sight only because the overlay has cached its name as absent."""
        with Tree(self._run.files) as written, suppress(PermissionError):
            return any(not written.stat(path) for path in list(self.masked) if self._latest.is_hidden(path))
        return True

    def hide_again(self) -> None:
        with self._lock:
            self._guarded(self._hide_new)

    def close(self) -> None:
        self._repository.catch_up = lambda: None
        with self._lock:
            if self._inotify:
                self._inotify.close()
                self._inotify = None

    def _start_events(self, loop: Loop) -> None:
        with self._lock:
            self._has_begun = True
            if self._inotify:
                loop.in_batches(self._inotify.fd, self.catch_up, _BATCH_SECONDS)
                self._watch_folders()
                if self._latest.is_outdated():
                    self._survey_again()
        self.has_missed_changes |= not self._is_watching

    def _watch_folders(self) -> bool:
        """Watch the folders of the latest survey, and tell whether any of them is new."""
        watched, self._is_complete = set(self._watched.items()), False
        if self._inotify and self._has_begun:
            with log.best_effort("watch a folder, so the repository is polled instead"):
                for folder in self._latest.folders:
                    watch = self._inotify.add_watch(f"{self._latest.repo}/{folder}", _EVENTS | _OTHER_EVENTS)
                    self._watched[watch] = folder
                # NFS sends no event for another machine's writes, nor when it renames a deleted file that is open.
                self._is_watching, self._is_complete = True, not nfs.holds(self._latest.repo)
        return not watched.issuperset(self._watched.items())

    def _read_events(self) -> bool:
        """Take the pending events, and tell whether any of them could mean a new secret."""
        has_news, rules, paths = False, self._repository.rules, set[str]()
        for event in self._inotify.pending() if self._inotify else ():
            path = join(self._watched.get(event.watch, ""), event.name)
            self.has_missed_changes |= bool(event.mask & inotify.IN_Q_OVERFLOW)
            paths.update([path] if event.name or event.mask & inotify.IN_Q_OVERFLOW else ())  # the top stands for all
            has_news = self._follow_rename(event, path) or has_news
            if event.mask & _OTHER_EVENTS:
                continue
            is_general = event.mask & (inotify.IN_ISDIR | inotify.IN_Q_OVERFLOW) or event.name == ".git"
            has_news = has_news or bool(is_general or kind_of(path) or rules.hide.match(path))
            has_news = has_news or (not event.mask & inotify.IN_MODIFY and self._is_hard_link(path))
        self._tell(paths)
        return has_news

    def _follow_rename(self, event: inotify.Event, path: str) -> bool:
        """Keep a secret hidden under its new name, and tell whether the event gave one a new name."""
        if event.mask & inotify.IN_MOVED_FROM:
            self._moves[event.cookie] = path
        if not (event.mask & inotify.IN_MOVED_TO and (origin := self._moves.pop(event.cookie, None))):
            return False
        moved = {path + each[len(origin) :] for each in self._at_start | self._renamed if is_within(each, origin)}
        self._renamed |= moved
        return bool(moved)

    def _tell(self, paths: set[str]) -> None:
        for listener in self.on_changes if paths else ():
            with log.best_effort("follow the host's changes"):
                listener(paths)

    def _is_hard_link(self, path: str) -> bool:
        with suppress(OSError):  # it is gone already
            return os.lstat(f"{self._latest.repo}/{path}").st_nlink > 1
        return False

    def _poll(self) -> None:
        self.catch_up()
        self.hide_again()  # the overlay may have cached a name as absent, and can forget that

    def _survey_again(self) -> None:
        self._guarded(self._survey)
        self._guarded(self._hide_new)
        self._repository.reread_secrets()
        before = set(self._watched.values())
        if self._watch_folders():  # what was made in a new folder before it was watched has sent no event
            self._tell(set(self._watched.values()) - before)
            self._is_complete = self._is_complete and not self._latest.is_outdated()

    def _survey(self) -> None:
        repository, survey = self._repository, self._repository.survey
        cache, listing = f"{self._run.repo_folder}/listing", f"{self._run.scratch}/later-listing"
        environ, started = repository.caller.environ, clock.stamp(self._run.scratch)
        now = take_survey(repository.path, repository.rules, environ, cache, listing, started)
        for path in self._renamed - now.hidden - now.masked:
            if os.path.lexists(f"{repository.path}/{path}"):
                now.hide(path)
        self._latest = now
        survey.secrets += [path for path in (*now.secrets, *now.masked) if path not in (self._known | survey.hidden)]
        if self._workspace.overlays:
            survey.hidden |= now.hidden | (now.masked - self._known)

    def _hide_new(self) -> None:
        late = (self._latest.private | self._latest.masked) - self._known
        if not self._workspace.overlays:  # a copy reads its shared folders from the host, unfiltered
            self._known |= late
            if exposed := [path for path in late if is_within_any(path, *self._workspace.shared)]:
                raise HostError(f"{min(exposed)} appeared in a folder that the copy shares with you")
            return
        for path in late:
            with Tree(self._run.files) as written, suppress(PermissionError):  # if in doubt, hide it
                status = written.stat(path)
                if status and not stat.S_ISDIR(status.st_mode):
                    continue  # the command's own file, or its whiteout, already covers the host's
            self.masked.add(path)
            self._remove(path)

    def _remove(self, path: str) -> None:
        deadline = time.monotonic() + _FILLING_SECONDS
        while True:
            try:
                return remove_from_view(self._view, path.split("/"))
            except OSError as error:  # the host may still be filling a folder
                if error.errno not in (errno.ENOTEMPTY, errno.ESTALE) or time.monotonic() > deadline:
                    raise

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except (OSError, SandboxrunError) as error:
            if os.path.isdir(self._repository.path):  # the scan reports a repository that has moved
                message = f"stopped, since a new secret could not be hidden: {error}"
                self._stop(Finding("builtin.hidden", "hold", message))
