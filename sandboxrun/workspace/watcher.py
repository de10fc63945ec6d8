"""Sees what the command touches while it runs, including what it later undoes. It can only add findings."""

import os
import select
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from sandboxrun.errors import HostError
from sandboxrun.fs import clock, libc
from sandboxrun.judge.changes import Touch
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.survey import Survey

if TYPE_CHECKING:
    from watchdog.observers.inotify_c import InotifyEvent

    from sandboxrun.workspace.events import Events

# inotify's masks. Creations, moves and deletions, in folders alone, following no link and passing over unlinked
# files; then writes and attributes.
_NAMING = 0x3C0 | 0x7000000
_EVERYTHING = _NAMING | 0x6
# Where the policy allows all, only a secret's name that comes and goes is of interest: not worth a watch everywhere.
_MAX_FREE_FOLDERS = 300
_MAX_TOUCHES = 1_000_000


class Watcher:
    def __init__(self, view: int, survey: Survey, rules: Rules, concealed: Collection[str]) -> None:
        """`view` is the command's tree. Events there have symlinks resolved."""
        self._view, self._survey, self._rules = view, survey, rules
        self._concealed = concealed
        try:
            self._fd = libc.call("inotify_init1", os.O_CLOEXEC)
        except OSError as error:
            hint = "end some programs that watch files, or run fewer at once (fs.inotify.max_user_instances)"
            raise HostError(f"cannot watch the workspace: {error.strerror}", hint) from None
        self._events: Events | None = None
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
        return self._fd

    def close(self) -> None:
        self._events.close() if self._events else os.close(self._fd)

    def _watch(self, folder: str) -> bool:
        is_restricted = self._rules.restricts(folder)
        if not (is_restricted or self._free_budget > 0) or self._is_litter(folder):
            return False
        self._free_budget -= not is_restricted
        mask = _EVERYTHING if is_restricted else _NAMING
        try:
            watch = libc.call(
                "inotify_add_watch", self._fd, os.fsencode(f"/proc/self/fd/{self._view}/{folder}/."), mask
            )
        except OSError:
            self.lost_events = self.lost_events or os.access(folder or ".", os.R_OK, dir_fd=self._view)
            return False
        self._folders[watch] = folder
        (self._free.discard if is_restricted else self._free.add)(watch)
        return True

    def _is_litter(self, folder: str) -> bool:
        if folder in self._survey.virtualenvs or not builtin.LITTER.isdisjoint(folder.split("/")):
            return True
        return "/site-packages/" in folder or folder.rpartition("/")[2] == ".git" or builtin.is_too_deep(folder)

    def drain(self) -> None:
        if self._events is None:
            (poller := select.poll()).register(self._fd, select.POLLIN)
            if not poller.poll(0):
                return
            from sandboxrun.workspace.events import Events

            self._events = Events(self._fd)
        while events := self._events.pending():
            for event in events:
                if event.is_queue_overflow or len(self._touches) > _MAX_TOUCHES:
                    self.lost_events = True
                elif event.name and event.wd in self._folders:
                    self._note(event, join(self._folders[event.wd], os.fsdecode(event.name)))

    def _note(self, event: "InotifyEvent", path: str) -> None:
        is_dir = event.is_directory
        is_ordinary = event.wd in self._free and event.is_create and not is_dir
        if is_ordinary and not builtin.is_secret_name(path.rpartition("/")[2]):
            return  # if it stays, the scan finds it; if it goes, we hear of that
        if event.is_attrib:
            self._attributes.add(path)
            return
        if event.is_moved_from:
            self._moves[event.cookie] = path
            self._touch(path, is_dir, moved_to="")
            return
        if event.is_moved_to and (origin := self._moves.pop(event.cookie, None)):
            self._touch(origin, is_dir, moved_to=path)
        if not (event.is_modify and path in self._touches):
            self._touch(path, is_dir)
        if is_dir and (event.is_create or event.is_moved_to):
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
