"""Writes that survive a crash, and locks that the kernel releases when their holder dies."""

import _thread
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from sandboxrun import log
from sandboxrun.fs import nfs
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.linux import libc
from sandboxrun.linux.libc import write_all

MAX_FSYNCS = 48  # beyond this, one syncfs is cheaper than an fsync each, though it writes everyone's dirty pages


class Barrier:
    """A set of files and folders that are made durable when the `with` block ends without an error."""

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
        """Add a folder's names and its mode."""
        if (tree.root, path) not in self._folders:
            self._folders.add((tree.root, path))
            fd = tree.folder(path)
            if len(self._fds) <= MAX_FSYNCS or os.fstat(fd).st_dev not in self._devices:
                self._hold(os.dup(fd))

    def parent(self, tree: Tree, path: str) -> None:
        self.folder(tree, parent_of(path))

    def file(self, tree: Tree, path: str) -> None:
        """Add a regular file's content and mode, but not its name."""
        if len(self._fds) <= MAX_FSYNCS:
            self._hold(tree.open(path))
        else:
            self.parent(tree, path)  # syncfs needs only one descriptor on each filesystem

    def _hold(self, fd: int) -> None:
        self._fds.append(fd)
        self._devices.add(os.fstat(fd).st_dev)

    def _flush(self) -> None:
        if len(self._fds) <= MAX_FSYNCS:
            for fd in self._fds:
                os.fsync(fd)
        else:
            for fd in {os.fstat(fd).st_dev: fd for fd in self._fds}.values():
                libc.call("syncfs", fd)


def replace(path: str, data: bytes, *, sync: bool = True, dir_fd: int | None = None) -> None:
    """Replace a file's content atomically. Without `sync`, a power loss may leave the file empty."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    with opened(draft, NEW_FILE, dir_fd) as fd:
        try:
            write_all(fd, data)
            if sync:
                os.fsync(fd)
            os.rename(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        except BaseException:
            os.unlink(draft, dir_fd=dir_fd)
            raise
    if sync:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """Make the names in a folder durable, but not the content of its files."""
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        os.fsync(fd)


def sync_in_background(folder: str) -> None:
    """Start to sync the folder's filesystem on another thread. This guarantees nothing, but shortens a later sync."""

    def sync(fd: int) -> None:
        with log.best_effort("sync in the background"):
            libc.call("syncfs", fd)
        os.close(fd)

    _thread.start_new_thread(sync, (os.open(folder, os.O_RDONLY),))


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Lock an existing file or folder against processes and threads. Without `wait`, raise BlockingIOError if taken."""
    with opened(path) as fd, ExitStack() as stack:
        is_nfs, is_folder = nfs.is_nfs(fd), os.path.isdir(fd)
        # NFS locks only a file that is open for writing.
        held = stack.enter_context(opened(path, os.O_RDWR)) if is_nfs and not is_folder else fd
        fcntl.flock(held, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        stack.callback(fcntl.flock, held, fcntl.LOCK_UN)  # closing is not enough if a forked child has a copy
        if is_nfs and is_folder:
            stack.enter_context(nfs.locked_on_server(path, wait=wait))
        yield
