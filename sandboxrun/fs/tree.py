"""Access to a tree by descriptor. No link is followed, so no path can lead out of it."""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
CHUNK = 1 << 20
_NOT_A_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Tree:
    """A folder and all below it. Paths are relative and slash-separated, and "" is the top.

    The folders above the last path stay open, so visiting paths in tree order opens each folder once. After moving or
    deleting a folder, call `forget`. Only one thread may use a tree at a time.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self._path = ""
        self._names: list[str] = []
        self._fds = [os.open(root, os.O_RDONLY | os.O_DIRECTORY)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()
        os.close(self._fds.pop())

    def forget(self, keep: int = 0) -> None:
        while len(self._names) > keep:
            self._names.pop()
            os.close(self._fds.pop())
        self._path = "/".join(self._names)

    def folder(self, path: str, *, create: bool = False) -> int:
        """Return a folder's descriptor, valid until the next call. `create` makes missing folders, with mode 700."""
        if path == self._path:
            return self._fds[-1]
        names = path.split("/") if path else []
        shared = 0
        while shared < min(len(names), len(self._names)) and names[shared] == self._names[shared]:
            shared += 1
        self.forget(shared)
        for name in names[shared:]:
            if name in ("", ".", ".."):
                raise OSError(errno.EINVAL, "not a plain relative path", path)
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=self._fds[-1])
            self._fds.append(os.open(name, FOLDER, dir_fd=self._fds[-1]))
            self._names.append(name)
            self._path = f"{self._path}/{name}" if self._path else name
        return self._fds[-1]

    def at(self, path: str, *, create: bool = False) -> tuple[int, str]:
        """Return the parent's descriptor and the last name, for the `dir_fd` form of a call."""
        parent, _, name = path.rpartition("/")
        return self._fds[-1] if parent == self._path else self.folder(parent, create=create), name or "."

    def stat(self, path: str) -> os.stat_result | None:
        """Return the path's status, or None if it does not exist or one of its parents is not a folder."""
        try:
            parent, name = self.at(path)
            return os.stat(name, dir_fd=parent, follow_symlinks=False)
        except OSError as error:
            if error.errno in _NOT_A_FOLDER:
                return None
            raise

    def names(self, path: str) -> list[str]:
        """List the names in a folder. The list is empty if the path is not a folder."""
        try:
            return os.listdir(self.folder(path))
        except OSError as error:
            if error.errno in _NOT_A_FOLDER:
                return []
            raise

    def is_folder(self, path: str) -> bool:
        status = self.stat(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def readlink(self, path: str) -> str:
        parent, name = self.at(path)
        return os.readlink(name, dir_fd=parent)

    def open(self, path: str, flags: int = 0) -> int:
        """Open a file for reading. This does not block if a FIFO has taken the file's place."""
        parent, name = self.at(path)
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=parent)

    def chunks(self, path: str) -> Iterator[bytes]:
        fd = self.open(path)
        try:
            while chunk := os.read(fd, CHUNK):
                yield chunk
        finally:
            os.close(fd)

    def read(self, path: str, limit: int) -> bytes | None:
        """Return a regular file's content, or None if there is no such file or it is larger than `limit`."""
        status = self.stat(path)
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return None
        return b"".join(self.chunks(path))

    def read_small(self, path: str, size: int) -> bytes:
        """Read a file of a known size in one call. It must be our own, and nobody may be changing it."""
        fd = self.open(path, os.O_NOATIME)  # updating the atime would double the cost
        try:
            data = os.read(fd, size + 1)
        finally:
            os.close(fd)
        return data if len(data) == size else b"".join(self.chunks(path))

    def digest(self, path: str) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(path):
            digest.update(chunk)
        return digest.hexdigest()


def remove(path: str, dir_fd: int | None = None) -> None:
    """Delete a tree that nobody is changing, whatever its depth and modes. shutil.rmtree copes with neither."""
    try:
        os.unlink(path, dir_fd=dir_fd)
        return
    except FileNotFoundError:
        return
    except IsADirectoryError:
        fd = _enter(path, dir_fd)
    try:
        pending = [_delete_files(fd)]
        while pending[-1] or len(pending) > 1:
            descending = bool(pending[-1])
            previous, fd = fd, _enter(pending[-1][-1] if descending else "..", fd)
            os.close(previous)
            if descending:
                pending.append(_delete_files(fd))
            else:
                pending.pop()
                os.rmdir(pending[-1].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(path, dir_fd=dir_fd)


def space_used(top: str, counts: Callable[[os.stat_result], bool] = bool) -> int:
    """Estimate the bytes that a tree's files take on disk. The tree may be changing, so the result is not exact."""
    files = (status for status in statuses_below(top) if not stat.S_ISDIR(status.st_mode) and counts(status))
    return sum(status.st_blocks * 512 // (status.st_nlink or 1) for status in files)


def statuses_below(top: str) -> Iterator[os.stat_result]:
    """Yield the status of everything below a folder, as far as it can be read."""
    pending = [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:  # a running command may delete or chmod anything
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                yield status
                if stat.S_ISDIR(status.st_mode):
                    pending.append(entry.path)


def statuses_in(root: int, folder: str, inode: int, names: Iterable[str]) -> list[os.stat_result] | None:
    """Return the status of each name in a folder, or None if one is out of reach or the folder has another inode.

    This is for visiting every file of a large tree. For speed it follows links on the way to the folder. A link that
    leads elsewhere ends at a folder with another inode.
    """
    try:
        fd = os.open(folder or ".", FOLDER, dir_fd=root)
        try:
            statuses = [os.stat(name, dir_fd=fd, follow_symlinks=False) for name in names]
            return statuses if os.fstat(fd).st_ino == inode else None
        finally:
            os.close(fd)
    except OSError:
        return None


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY, dir_fd: int | None = None) -> Iterator[int]:
    """Hold a descriptor open for the block. A file that this creates has mode 600."""
    fd = os.open(path, flags, 0o600, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def _enter(name: str, dir_fd: int | None) -> int:
    if name != ".." and os.stat(name, dir_fd=dir_fd, follow_symlinks=False).st_mode & 0o700 != 0o700:
        os.chmod(name, 0o700, dir_fd=dir_fd)
    return os.open(name, FOLDER, dir_fd=dir_fd)


def _delete_files(fd: int) -> list[str]:
    """Delete everything in a folder except its subfolders, and return their names."""
    folders = []
    for name in os.listdir(fd):
        try:
            os.unlink(name, dir_fd=fd)
        except IsADirectoryError:
            folders.append(name)
    return folders
