"""Our own changes to a mounted overlay: hiding secrets that the host creates, and making folders movable.

The command is running meanwhile, so these changes are made by descriptor, and only through its view.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxrun import log
from sandboxrun.fs.tree import FOLDER, Tree, remove
from sandboxrun.judge.builtin import MAX_DEPTH, MOVING


def make_movable(view: int, repo: str, path: str) -> None:
    """An overlay refuses to rename a folder of its lower layer. Put an equal one of the upper layer in its place."""
    if os.path.isdir(f"{repo}/{path}"):
        with Tree(f"/proc/self/fd/{view}") as tree:
            parent, name = tree.at(path)
            _copy_up(parent, name, MAX_DEPTH)


def undo_copy_ups(folder: int) -> list[str]:
    """List a folder of the upper layer, after putting back whatever `make_movable` was moving when it was cut short."""
    names = os.listdir(folder)
    if not any(name.startswith(MOVING) for name in names):
        return names
    for name in names:
        if (temporary := _temporary_name(name)) in names:
            # The command can make such names too, and they need not be folders.
            with log.best_effort("put back a folder"), _open_folder(folder, name) as old:
                with _open_folder(folder, temporary) as new:
                    for entry in os.listdir(new):
                        remove(entry, old)  # the whiteout that the move left
                        _move(new, entry, old)
                os.rmdir(temporary, dir_fd=folder)
    for name in os.listdir(folder):
        if name.startswith(MOVING):
            with suppress(OSError):  # it is empty only if the move had not begun
                os.rmdir(name, dir_fd=folder)
    return os.listdir(folder)


def _temporary_name(name: str) -> str:
    return MOVING + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _copy_up(parent: int, name: str, depth: int) -> None:
    temporary = _temporary_name(name)
    status = os.stat(name, dir_fd=parent, follow_symlinks=False)
    os.mkdir(temporary, 0o700, dir_fd=parent)
    with _open_folder(parent, name) as old, _open_folder(parent, temporary) as new:
        try:
            _move_content(old, new, depth)
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.fchmod(new, stat.S_IMODE(status.st_mode))
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            os.fchmod(new, 0o700)
            _move_content(new, old, depth)
            os.rmdir(temporary, dir_fd=parent)
            raise


def _move_content(old: int, new: int, depth: int) -> None:
    for name in os.listdir(old):
        try:
            _move(old, name, new)
        except OSError as error:
            if error.errno != errno.EXDEV or not depth:
                raise
            _copy_up(old, name, depth - 1)
            _move(old, name, new)


def _move(old: int, name: str, new: int) -> None:
    try:
        os.rename(name, name, src_dir_fd=old, dst_dir_fd=new)
    except PermissionError:  # moving a folder writes to it
        with _open_folder(old, name):
            os.rename(name, name, src_dir_fd=old, dst_dir_fd=new)


@contextmanager
def _open_folder(parent: int, name: str) -> Iterator[int]:
    """Open a folder, and give its owner full permissions until the block ends."""
    pinned = os.open(name, os.O_PATH | FOLDER, dir_fd=parent)
    handle, mode = f"/proc/self/fd/{pinned}", stat.S_IMODE(os.fstat(pinned).st_mode)
    ours = (mode | 0o700) ^ stat.S_ISVTX  # if the command sets a mode meanwhile, the sticky bit shows that
    try:
        if mode & 0o700 != 0o700:
            os.chmod(handle, ours)
        fd = os.open(handle, os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)
    finally:
        if mode & 0o700 != 0o700 and stat.S_IMODE(os.fstat(pinned).st_mode) == ours:
            with log.best_effort("restore the mode of a folder"):
                os.chmod(handle, mode)
        os.close(pinned)


def remove_from_view(folder: int, names: list[str]) -> None:
    """Take the path with these components, and all in it, out of the view. The repository keeps it."""
    with suppress(FileNotFoundError, NotADirectoryError):  # it is already gone
        if len(names) == 1 and not stat.S_ISDIR(os.stat(names[0], dir_fd=folder, follow_symlinks=False).st_mode):
            os.unlink(names[0], dir_fd=folder)
            return
        with _open_folder(folder, names[0]) as inner:
            for rest in [names[1:]] if names[1:] else [[name] for name in os.listdir(inner)]:
                remove_from_view(inner, rest)
        if len(names) == 1:
            os.rmdir(names[0], dir_fd=folder)
