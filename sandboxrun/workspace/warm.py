"""The warm copy: what a run has left untouched of its copy, which the next run only has to bring up to date.

A run takes it by renaming it, so that no other run has it, and a crash leaves none behind. It is never synced, so it
counts only until the machine restarts.
"""

import marshal
import os
import stat
from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs import clock, durable
from sandboxrun.fs.host import head
from sandboxrun.fs.paths import ancestors, is_within, join, mount_point_of
from sandboxrun.fs.tree import Tree
from sandboxrun.linux.mounts import mounted_filesystems
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository

# For each folder, its names joined by slashes, and a hash of the inode and ctime that each had in the repository.
# A hash of 0 matches no file.
type Versions = dict[str, tuple[str, list[int]]]

# On these, a write to a file that has no unsaved pages changes its ctime, and inodes keep their numbers.
_TRUSTED_FILESYSTEMS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "overlay"})
_FORMAT = 1


class WarmCopy(Struct):
    """What must be known of a run's copy in order to keep it warm."""

    workspace: Workspace
    versions: Versions
    unfit: Collection[str]  # paths that we altered for this run, and the secrets that it was shown
    changed: set[str] = set()  # the folders in or below which something was written; the scan adds them


def can_stay_warm(repository: Repository, run: RunFolder) -> bool:
    repo, filesystems = repository.path, mounted_filesystems()
    points = [mount_point_of(top, filesystems) for top in (repo, run.folder)]
    points += (point for point in filesystems if is_within(point, repo))
    with Tree(repo) as tree:  # a revealed secret that is a link would stay in the copy under its other name
        revealed = (status for top in repository.rules.revealed for _, status in files_below(tree, top))
        has_aliases = any(stat.S_ISLNK(status.st_mode) or status.st_nlink > 1 for status in revealed)
    return not has_aliases and all(filesystems.get(point) in _TRUSTED_FILESYSTEMS for point in points)


def write_back(repo: str, paths: Iterable[str]) -> None:
    """Flush these files to disk before they are copied.

    A write through mmap changes a file's ctime only if the page was clean. Without the flush, a later run could miss
    it.
    """
    with Tree(repo) as tree, durable.Barrier() as barrier:
        for path in paths:
            with log.best_effort(f"write back {path}"):  # it has been changed since, or cannot be copied either
                barrier.file(tree, path)


def take_warm(run: RunFolder, now: int) -> tuple[Versions, int]:
    """Move the warm copy to the run's `files`, if there is a usable one.

    Return the versions of the files that it holds, and the time at which it was last up to date.
    """
    errors, taken = (OSError, EOFError, ValueError, TypeError), f"{run.scratch}/taken"
    with log.best_effort("use the warm copy", *errors), suppress(FileNotFoundError):
        os.rename(run.warm_copy, taken)
        with open(f"{taken}/versions", "rb") as file:
            key, versions, ready = marshal.loads(file.read())
        if key == _key() and ready <= now:  # otherwise the clock has been set back
            os.rename(f"{taken}/files", run.files)
            return versions, ready
    return {}, 0


def keep_warm(run: RunFolder, copy: WarmCopy, kept: Iterable[str]) -> None:
    """Move all that is still as it was copied out of the run's `files`, except `kept`, and offer it to the next run."""
    unfit = {*copy.unfit, *kept}
    changed = {*copy.changed, "", *(folder for path in unfit for folder in ancestors(path))}
    os.makedirs(f"{run.scratch}/warm/files", 0o700)
    with Tree(run.files) as files, Tree(f"{run.scratch}/warm/files") as warm:
        # These folders are made anew, since the command may have given them attributes.
        pending = [""]
        for folder in pending:
            source, target = files.folder(folder), warm.folder(folder, create=True)
            pending += _move_untouched(copy.workspace, folder, source, target, changed, unfit)
    record = marshal.dumps((_key(), copy.versions, copy.workspace.ready))
    durable.replace(f"{run.scratch}/warm/versions", record, sync=False)
    os.rename(f"{run.scratch}/warm", run.warm_copy)  # this fails if another run has been quicker


def _move_untouched(
    workspace: Workspace, folder: str, source: int, target: int, changed: Container[str], unfit: Container[str]
) -> list[str]:
    """Move a folder's untouched entries. Return its subfolders that hold both such entries and others."""
    mixed = []
    for name in os.listdir(source):
        path, status = join(folder, name), os.stat(name, dir_fd=source, follow_symlinks=False)
        is_folder = stat.S_ISDIR(status.st_mode)
        if path in unfit or (is_folder and workspace.copied.get(path) != status.st_ino):
            continue
        if is_folder and path in changed:
            os.chmod(name, status.st_mode & 0o777 | 0o700, dir_fd=source)
            mixed.append(path)
        elif not clock.is_after(status.st_ctime_ns, workspace.ready):
            if is_folder and not status.st_mode & stat.S_IWUSR:
                os.chmod(name, 0o700, dir_fd=source)  # moving a folder writes to it
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
    return mixed


def _key() -> tuple[int, bytes, int, int]:
    return _FORMAT, head("/proc/sys/kernel/random/boot_id", 64), os.geteuid(), os.getegid()
