"""How far a live run's workspace and the repository have been brought into step since the run began."""

import os

from msgspec import Struct

from sandboxrun.fs.paths import name_of, parent_of

type FileStamp = tuple[int, int, str]  # the inode, the ctime and the SHA-256 of a file or link among the run's files


class SyncStep(Struct, frozen=True, array_like=True):
    """A record that a path of the workspace holds nothing new, because it has landed or came from the user."""

    path: str
    exists: bool
    stamp: FileStamp | None = None  # None for a folder, and for a file that an overlay reads from the repository
    folder: tuple[int, int] | None = None  # a folder's inode in the repository, and its mode
    is_written: bool = True  # whether that folder is among the run's files
    ctime: int | None = None  # of the user's file on which it builds from now on; 0 matches none, and None keeps it


class SyncState(Struct):
    in_step: dict[str, FileStamp | None] = {}  # the entries of the run's files that are no change; None for an absence
    ctimes: dict[str, int] = {}  # of the user's files that the workspace builds on, where not those of the start
    present: dict[str, set[str]] = {}  # by folder, the names that came into step while they existed

    def is_in_step(self, path: str, status: os.stat_result) -> bool:
        return (self.in_step.get(path) or ())[:2] == (status.st_ino, status.st_ctime_ns)

    def record(self, step: SyncStep) -> None:
        names = self.present.setdefault(parent_of(step.path), set())
        (names.add if step.stamp or (step.folder and step.is_written) else names.discard)(name_of(step.path))
        if step.stamp or not step.exists:
            self.in_step[step.path] = step.stamp
        else:
            self.in_step.pop(step.path, None)
        if step.ctime is not None:
            self.ctimes[step.path] = step.ctime
