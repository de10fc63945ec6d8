"""Sees what the command touches while it runs, including what it later undoes. It can only add findings."""

import os
from collections.abc import Collection
from contextlib import suppress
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

# Where the policy allows all, only a secret's name that comes and goes is of interest: not worth a watch everywhere.
_MAX_FREE_FOLDERS = 300
_MAX_TOUCHES = 1_000_000
_WATCH_FLAGS = inotify.IN_ONLYDIR | inotify.IN_DONT_FOLLOW | inotify.IN_EXCL_UNLINK
_NAMING = _WATCH_FLAGS | inotify.IN_CREATE | inotify.IN_DELETE | inotify.IN_MOVED_FROM | inotify.IN_MOVED_TO
_EVERYTHING = _NAMING | inotify.IN_MODIFY | inotify.IN_ATTRIB
_REST_SECONDS = 0.01
_SETTLE_SECONDS = 0.15  # long enough for a temporary file to be renamed onto its target
_MAX_REPORTED = 20


class Watcher:
    def __init__(self, view: int, survey: Survey, rules: Rules, concealed: Collection[str]) -> None:
        """`view` is the command's tree. Events there have symlinks resolved."""
        self._view, self._survey, self._rules = view, survey, rules
        self._concealed = concealed
        try:
            self._inotify = inotify.Inotify()
        except OSError as error:
            hint = "end some programs that watch files, or run fewer at once (fs.inotify.max_user_instances)"
            raise HostError(f"cannot watch the workspace: {error.strerror}", hint) from None
        self._folders: dict[int, str] = {}
        self._free: set[int] = set()
        self._moves: dict[int, str] = {}
        self._touches: dict[str, Touch] = {}
        self._attributes: set[str] = set()
        self._at_start: dict[str, set[str]] = {}
        self._free_budget = _MAX_FREE_FOLDERS
        self.recent: list[str] = []
        self.lost_events = False
        is_all_free = not rules.restricts("")
        for folder in survey.folders:
            if is_all_free and not self._free_budget:
                break
            self._watch(folder)
        self._free_budget = _MAX_FREE_FOLDERS  # as many again for the folders that the command makes

    def fileno(self) -> int:
        return self._inotify.fd

    def close(self) -> None:
        self._inotify.close()

    def _watch(self, folder: str) -> bool:
        is_restricted = self._rules.restricts(folder)
        if not (is_restricted or self._free_budget > 0) or self._is_litter(folder):
            return False
        self._free_budget -= not is_restricted
        mask = _EVERYTHING if is_restricted else _NAMING
        try:
            watch = self._inotify.add_watch(f"/proc/self/fd/{self._view}/{folder}/.", mask)
        except OSError:
            self.lost_events = self.lost_events or os.access(folder or ".", os.R_OK, dir_fd=self._view)
            return False
        self._folders[watch] = folder
        (self._free.discard if is_restricted else self._free.add)(watch)
        return True

    def _is_litter(self, folder: str) -> bool:
        if folder in self._survey.virtualenvs or not builtin.LITTER.isdisjoint(folder.split("/")):
            return True
        return "/site-packages/" in folder or name_of(folder) == ".git" or builtin.is_too_deep(folder)

    def drain(self) -> None:
        for event in self._inotify.pending():
            if event.mask & inotify.IN_Q_OVERFLOW or len(self._touches) > _MAX_TOUCHES:
                self.lost_events = True
            elif event.name and event.watch in self._folders:
                self._note(event, join(self._folders[event.watch], event.name))

    def _note(self, event: inotify.Event, path: str) -> None:
        is_dir = bool(event.mask & inotify.IN_ISDIR)
        is_ordinary = event.watch in self._free and event.mask & inotify.IN_CREATE and not is_dir
        if is_ordinary and not is_secret_name(name_of(path)):
            return  # if it stays, the scan finds it; if it goes, we hear of that
        if event.mask & inotify.IN_ATTRIB:
            self._attributes.add(path)
            return
        if event.mask & inotify.IN_MOVED_FROM:
            self._moves[event.cookie] = path
            self._touch(path, is_dir, moved_to="")
            return
        if event.mask & inotify.IN_MOVED_TO and (origin := self._moves.pop(event.cookie, None)):
            self._touch(origin, is_dir, moved_to=path)
        if not (event.mask & inotify.IN_MODIFY and path in self._touches):
            self._touch(path, is_dir)
        if is_dir and event.mask & (inotify.IN_CREATE | inotify.IN_MOVED_TO):
            self._watch_tree(path)

    def _watch_tree(self, top: str) -> None:
        """Watching a folder again renames it here, as a move needs."""
        pending = [top]
        for folder in pending:
            if self._watch(folder):
                with suppress(OSError), os.scandir(f"/proc/self/fd/{self._view}/{folder}") as entries:
                    pending += [join(folder, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]

    def _touch(self, path: str, is_dir: bool, moved_to: str | None = None) -> None:
        if builtin.MOVING in path or any(is_within(path, top) for top in self._concealed):
            return  # our own doing
        folder, _, name = path.rpartition("/")
        if folder not in self._at_start:
            self._at_start[folder] = set(self._survey.names(folder))
        if path not in self._touches:
            self.recent.append(path)
        self._touches[path] = Touch(path, is_dir, name not in self._at_start[folder], moved_to)

    def touches(self) -> dict[str, Touch]:
        return self._touches

    def virtualenvs(self) -> frozenset[str]:
        """The new folders at the top that are such by now."""
        folders = (path for path, touch in self._touches.items() if touch.is_dir and touch.is_new and "/" not in path)
        return frozenset(f for f in folders if os.access(f"{f}/{builtin.VIRTUALENV_MARK}", os.F_OK, dir_fd=self._view))

    def finish(self) -> tuple[Touch, ...]:
        """Every touch, once the command is dead."""
        self.drain()
        for path in self._attributes.difference(self._touches):
            # The kernel reports `chmod` and `touch` alike. Only the first is a touch, and it leaves the mtime alone.
            with suppress(OSError):
                status = os.stat(path, dir_fd=self._view, follow_symlinks=False)
                if not clock.is_after(status.st_mtime_ns, self._survey.started):
                    self._touch(path, path in self._survey.folders)
        return tuple(self._touches.values())


class TouchReporter:
    """Tells the caller of each forbidden touch while the command still runs."""

    def __init__(self, repository: Repository, watcher: Watcher, loop: Loop, unsure: Collection[str]) -> None:
        """Files with a name in `unsure` are passed over, since only their final content can decide about them."""
        self._repository, self._watcher, self._loop, self._unsure = repository, watcher, loop, unsure
        self._reported = 0
        self._is_due = False
        loop.in_batches(watcher.fileno(), self._drain, _REST_SECONDS)

    def _drain(self) -> None:
        self._watcher.drain()
        if self._watcher.recent and not self._is_due and self._reported < _MAX_REPORTED:
            self._is_due = True
            batch, self._watcher.recent = self._watcher.recent, []
            self._loop.after(_SETTLE_SECONDS, lambda: self._report(batch))

    def _report(self, batch: list[str]) -> None:
        self._watcher.drain()
        touches = self._watcher.touches()
        recent = [touches[path] for path in batch if name_of(path) not in self._unsure]
        with Tree(self._repository.path) as tree:
            facts = self._repository.facts(tree, {touch.path: touch.is_dir for touch in recent})
            paths = PathJudge(self._repository.rules, facts, self._watcher.virtualenvs())
            for finding in islice(judge_touches(paths, recent, touches), _MAX_REPORTED - self._reported):
                self._reported += 1
                self._repository.caller.notify(finding)
        self._is_due = False
        self._drain()
