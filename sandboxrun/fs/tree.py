"""Access to a tree by descriptor. No link is followed, so no path can lead out of it."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
CHUNK = 1 << 20
_NOT_A_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Tree:
    """PathJudge are relative and slash-separated; "" is the top.

    The folders above the last path stay open, so visiting paths in tree order opens each folder once. After moving
    or deleting a folder, call `forget`. One thread at a time.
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
        """The folder's descriptor, valid until the next call. `create` makes missing folders, for the owner alone."""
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
        """The parent's descriptor and the last name, for the `dir_fd` form of a call."""
        parent, _, name = path.rpartition("/")
        return self._fds[-1] if parent == self._path else self.folder(parent, create=create), name or "."

    def stat(self, path: str) -> os.stat_result | None:
        """None where nothing is, also when a parent is no folder."""
        try:
            parent, name = self.at(path)
            return os.stat(name, dir_fd=parent, follow_symlinks=False)
        except OSError as error:
            if error.errno in _NOT_A_FOLDER:
                return None
            raise

    def names(self, path: str) -> list[str]:
        """What the folder holds; nothing where there is no folder."""
        try:
            return os.listdir(self.folder(path))
        except OSError as error:
            if error.errno in _NOT_A_FOLDER:
                return []
            raise

    def readlink(self, path: str) -> str:
        parent, name = self.at(path)
        return os.readlink(name, dir_fd=parent)

    def open(self, path: str, flags: int = 0) -> int:
        """Open for reading. A FIFO put in a file's place does not block."""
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
        """A regular file's content; None where there is none, or it is larger than `limit`."""
        status = self.stat(path)
        if status is None or not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return None
        return b"".join(self.chunks(path))

    def read_small(self, path: str, size: int) -> bytes:
        """In one call, for a file of our own that nobody is changing."""
        fd = self.open(path, os.O_NOATIME)  # noting the access would double the cost
        try:
            data = os.read(fd, size + 1)
        finally:
            os.close(fd)
        return data if len(data) == size else b"".join(self.chunks(path))

    def digest(self, path: str) -> str:
        import hashlib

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


def _enter(name: str, dir_fd: int | None) -> int:
    if name != ".." and os.stat(name, dir_fd=dir_fd, follow_symlinks=False).st_mode & 0o700 != 0o700:
        os.chmod(name, 0o700, dir_fd=dir_fd)
    return os.open(name, FOLDER, dir_fd=dir_fd)


def _delete_files(fd: int) -> list[str]:
    """Returns the folders that remain."""
    folders = []
    for name in os.listdir(fd):
        try:
            os.unlink(name, dir_fd=fd)
        except IsADirectoryError:
            folders.append(name)
    return folders


def space_used(top: str, counts: Callable[[os.stat_result], bool] = bool) -> int:
    """In bytes, as far as it can be seen. The tree may be changing, so this is a measure and never a judgement."""
    total, pending = 0, [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    pending.append(entry.path)
                elif counts(status):
                    total += status.st_blocks * 512 // (status.st_nlink or 1)
    return total
