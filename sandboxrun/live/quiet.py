"""Knowing which of a live run's folders need no scan, so that a turn costs what it touched and not what came before.

A write through mmap sends no event. The scan at the run's end reads everything, and finds it.
"""

import os
from collections.abc import Iterable, Set
from contextlib import suppress

from sandboxrun import log
from sandboxrun.fs.paths import ancestors, is_within, join
from sandboxrun.fs.tree import Tree, opened
from sandboxrun.linux import inotify

_EVENTS = inotify.IN_CREATE | inotify.IN_DELETE | inotify.IN_MOVED_FROM | inotify.IN_MOVED_TO | inotify.IN_MODIFY
_EVENTS |= inotify.IN_ATTRIB | inotify.IN_ONLYDIR


class QuietFolders:
    """The folders in and below which the last scan found nothing, and nothing has been written since."""

    def __init__(self, files: Tree, view: int) -> None:
        self._watches: dict[int, str] = {}
        self._quiet: set[str] = set()
        self._inotify: inotify.Inotify | None = None
        self._is_usable = False
        # On older kernels, a write through an overlay sends no event in its upper layer.
        with log.best_effort("watch the run's files"):
            self._inotify = inotify.Inotify()
            self._inotify.add_watch(files.root, _EVENTS)
            with opened(".", os.O_TMPFILE | os.O_WRONLY, view) as fd:
                os.write(fd, b"?")
            self._is_usable = any(event.mask & inotify.IN_MODIFY for event in list(self._inotify.pending()))

    def __contains__(self, folder: object) -> bool:
        return folder in self._quiet

    def watch(self, files: Tree, folder: str) -> bool:
        """Watch a folder that is about to be scanned, and tell whether that works."""
        if self._inotify and self._is_usable:
            with suppress(OSError):  # it is gone, or there are too many watches
                self._watches[self._inotify.add_watch(f"/proc/self/fd/{files.folder(folder)}", _EVENTS)] = folder
                return True
        return False

    def read_events(self) -> None:
        for event in self._inotify.pending() if self._inotify else ():
            path = join(self._watches.get(event.watch, ""), event.name)
            if event.mask & inotify.IN_Q_OVERFLOW:
                self._quiet.clear()
            elif event.mask & inotify.IN_ISDIR and path in self._quiet:  # another folder may be there now
                self._quiet = {folder for folder in self._quiet if not is_within(folder, path)}
            self._quiet.difference_update(ancestors(path))

    def add(self, scanned: Set[str], busy: Iterable[str]) -> None:
        """Record a scan of these watched folders. The `busy` paths need another one."""
        self._quiet |= scanned - {folder for path in busy for folder in (path, *ancestors(path))}

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
