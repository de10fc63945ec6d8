"""Our own changes to a mounted overlay. The command is alive, so they go by descriptor, through the view alone."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxrun.fs.tree import FOLDER, Tree
from sandboxrun.policy.builtin import MAX_DEPTH, MOVING


def make_movable(view: int, repo: str, path: str) -> None:
    """An overlay refuses to rename a folder of its lower layer. Put an equal one of the upper layer in its place."""
    if os.path.isdir(f"{repo}/{path}"):
        with Tree(f"/proc/self/fd/{view}") as tree:
            parent, name = tree.at(path)
            _lift(parent, name, MAX_DEPTH)


def _lift(parent: int, name: str, depth: int) -> None:
    twin = MOVING + os.urandom(4).hex()
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    os.mkdir(twin, 0o700, dir_fd=parent)
    with _entered(parent, name) as old, _entered(parent, twin) as new:
        try:
            _move_content(old, new, depth)
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.rename(twin, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            _move_content(new, old, depth)
            os.rmdir(twin, dir_fd=parent)
            raise
        os.fchmod(new, stat.S_IMODE(status.st_mode))


def _move_content(old: int, new: int, depth: int) -> None:
    for name in os.listdir(old):
        try:
            _move(old, name, new)
        except OSError as error:
            if error.errno != errno.EXDEV or not depth:
                raise
            _lift(old, name, depth - 1)
            _move(old, name, new)


def _move(old: int, name: str, new: int) -> None:
    try:
        os.rename(name, name, src_dir_fd=old, dst_dir_fd=new)
    except PermissionError:  # moving a folder writes to it
        with _entered(old, name):
            os.rename(name, name, src_dir_fd=old, dst_dir_fd=new)


@contextmanager
def _entered(parent: int, name: str) -> Iterator[int]:
    """A folder, open to its owner for the time being."""
    pinned = os.open(name, os.O_PATH | FOLDER, dir_fd=parent)
    handle, mode = f"/proc/self/fd/{pinned}", stat.S_IMODE(os.fstat(pinned).st_mode)
    try:
        if mode & 0o700 != 0o700:
            os.chmod(handle, mode | 0o700)
        fd = os.open(handle, os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)
    finally:
        if mode & 0o700 != 0o700:
            with suppress(OSError):
                os.chmod(handle, mode)
        os.close(pinned)


def conceal(folder: int, names: list[str]) -> None:
    """Take the path with these components, and all in it, out of the view. The repository keeps it."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if len(names) == 1 and not stat.S_ISDIR(os.stat(names[0], dir_fd=folder, follow_symlinks=False).st_mode):
            os.unlink(names[0], dir_fd=folder)
            return
        with _entered(folder, names[0]) as inner:
            for rest in [names[1:]] if names[1:] else [[name] for name in os.listdir(inner)]:
                conceal(inner, rest)
        if len(names) == 1:
            os.rmdir(names[0], dir_fd=folder)
