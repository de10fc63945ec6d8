"""Writes that survive a crash, and locks that the kernel releases when their holder dies."""

import _thread
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.linux import libc
from sandboxrun.linux.libc import write_all

FEW = 48  # beyond this, one syncfs is cheaper than an fsync each, though it pays for everyone's dirty pages


def replace(path: str, data: bytes, *, sync: bool = True) -> None:
    """Readers see the old content or the new, whole. Without `sync`, a power loss may leave an empty file."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_all(fd, data)
        if sync:
            os.fsync(fd)
        os.rename(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    finally:
        os.close(fd)
    if sync:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """Make the folder's own entries durable; not their contents."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Barrier:
    """Collects files and folders, and makes them durable when its block ends without an error."""

    def __init__(self) -> None:
        self._folders: set[tuple[str, str]] = set()
        self._fds: list[int] = []
        self._devices: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._flush()
        finally:
            for fd in self._fds:
                os.close(fd)

    def folder(self, tree: Tree, path: str) -> None:
        """The folder's own entries and mode."""
        if (tree.root, path) not in self._folders:
            self._folders.add((tree.root, path))
            fd = tree.folder(path)
            if len(self._fds) <= FEW or os.fstat(fd).st_dev not in self._devices:
                self._hold(os.dup(fd))

    def parent(self, tree: Tree, path: str) -> None:
        self.folder(tree, parent_of(path))

    def file(self, tree: Tree, path: str) -> None:
        """A regular file's content and mode; not its name."""
        if len(self._fds) <= FEW:
            self._hold(tree.open(path))
        else:
            self.parent(tree, path)  # stands for its filesystem

    def _hold(self, fd: int) -> None:
        self._fds.append(fd)
        self._devices.add(os.fstat(fd).st_dev)

    def _flush(self) -> None:
        if len(self._fds) <= FEW:
            for fd in self._fds:
                os.fsync(fd)
        else:
            for fd in {os.fstat(fd).st_dev: fd for fd in self._fds}.values():
                libc.call("syncfs", fd)


def sync_in_background(folder: str) -> None:
    """Begin to sync the folder's filesystem on another thread. It promises nothing, but a later sync is then short."""

    def sync(fd: int) -> None:
        with suppress(OSError):
            libc.call("syncfs", fd)
        os.close(fd)

    _thread.start_new_thread(sync, (os.open(folder, os.O_RDONLY),))


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Hold an existing file or folder against other processes and threads. Without `wait`: BlockingIOError."""
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
    finally:
        os.close(fd)
