"""Noticing the folders that an overlay copies up, so that a large repository is watched only where it is written to.

A folder's first write comes before its watch. So a call that could undo that write waits in the listener until the
events have been read, and what the folder holds by then stands in for the events that were missed.
"""

import os
import stat
from collections.abc import Iterator

from sandboxrun.fs.paths import join
from sandboxrun.fs.tree import Tree
from sandboxrun.linux import inotify
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository

WATCHED_AT_START = 300  # the folders nearest the top
EVENTS = inotify.IN_ONLYDIR | inotify.IN_CREATE | inotify.IN_MOVED_TO


def are_followed(repository: Repository, workspace: Workspace) -> bool:
    """Tell whether copy-ups must be followed: the policy restricts writes, and the folders are too many to watch."""
    is_large = len(repository.survey.folders) > WATCHED_AT_START
    return bool(workspace.overlays) and is_large and repository.rules.restricts("")


def written_in(upper: Tree, repo: Tree, folder: str) -> Iterator[tuple[str, bool]]:
    """Yield each path that was made or written to in a folder of the upper layer, and whether it is a folder."""
    for path in (join(folder, name) for name in upper.names(folder)):
        if (now := upper.stat(path)) and not stat.S_ISCHR(now.st_mode):  # the scan finds a whiteout
            is_dir, lower = stat.S_ISDIR(now.st_mode), repo.stat(path)
            if not lower or is_dir != stat.S_ISDIR(lower.st_mode) or (not is_dir and _was_written(now, lower)):
                yield path, is_dir


def _was_written(now: os.stat_result, lower: os.stat_result) -> bool:
    """Tell a write from `touch`, which sets both times alike, and from merely opening the file for writing."""
    return now.st_mtime_ns not in (lower.st_mtime_ns, now.st_atime_ns)
