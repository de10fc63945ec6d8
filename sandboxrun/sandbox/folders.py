"""The system calls that create or rename a folder, for which the workspace must be prepared. Paths are untrusted."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from sandboxrun.fs.paths import is_within, join, name_of, relative_to
from sandboxrun.fs.tree import FOLDER, opened
from sandboxrun.linux.libc import AT_FDCWD, closing_fd
from sandboxrun.linux.listener import Call, Handler
from sandboxrun.linux.process import status_field
from sandboxrun.workspace.copy_ups import UNDOING_CALLS
from sandboxrun.workspace.live import make_movable
from sandboxrun.workspace.watcher import Watcher

MKDIR_CALLS = ("mkdir", "mkdirat")
RENAME_CALLS = ("rename", "renameat", "renameat2")
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2


class FolderCalls(Struct, frozen=True):
    view: int
    builder: int  # the pid of the sandbox's first process, which makes the mount points
    repo: str
    inside: str  # the workspace's path, as the command sees it
    watcher: Watcher | None

    def handlers(self) -> dict[str, Handler]:
        handlers: dict[str, Handler] = dict.fromkeys(MKDIR_CALLS, self._on_mkdir)
        handlers |= dict.fromkeys(RENAME_CALLS, self._on_rename)
        return handlers | dict.fromkeys(UNDOING_CALLS if self.watcher and self.watcher.upper else (), self._catch_up)

    def _catch_up(self, _: Call) -> None:
        if self.watcher and self.watcher.upper:
            self.watcher.drain()

    def _on_mkdir(self, call: Call) -> int | None:
        """Make the folder ourselves, so that it is watched before the command can create and delete a file in it."""
        if call.pid == self.builder:
            return None
        args = call.arguments if call.name == "mkdirat" else (AT_FDCWD, *call.arguments)
        with suppress(OSError), self._parent(call, args[0], args[1]) as (parent, path):  # the call reports the error
            if self.watcher and self.watcher.wants(path) and os.fstat(parent).st_mode & 0o300 == 0o300:
                mode = args[2] & 0o1777 & ~status_field(call.pid, b"Umask:", 8)
                os.mkdir(name_of(path), mode, dir_fd=parent)
                with opened(name_of(path), os.O_PATH | FOLDER, parent) as made:
                    if (now := os.fstat(made).st_mode) & mode != mode:  # our own umask is stricter
                        os.chmod(f"/proc/self/fd/{made}", stat.S_IMODE(now) | mode)
                self.watcher.watch(path)
                return 0
        return None

    def _on_rename(self, call: Call) -> None:
        """Make a folder of the overlay movable, unless the call is going to fail anyway."""
        args = (AT_FDCWD, call.arguments[0], AT_FDCWD, call.arguments[1]) if call.name == "rename" else call.arguments
        flags = args[4] if call.name == "renameat2" else 0
        self._catch_up(call)
        if not flags & RENAME_EXCHANGE and call.is_surely_no_folder(args[0], args[1]):
            return  # most renames save a file, and need no more than this
        with suppress(OSError), self._parent(call, args[0], args[1]) as (parent, old):  # the call reports the error
            if not (flags & RENAME_EXCHANGE or _is_folder(parent, name_of(old))):
                return
            with self._parent(call, args[2], args[3]) as (target, new):
                if is_within(new, old) or not _has_room(target, name_of(new), flags):
                    return
            for path in (old, new) if flags & RENAME_EXCHANGE else (old,):
                make_movable(self.view, self.repo, path)
                if self.watcher:
                    self.watcher.watch_tree(path)

    @contextmanager
    def _parent(self, call: Call, folder: int, address: int) -> Iterator[tuple[int, str]]:
        """Yield the parent of a path argument, and the path within the workspace. Raise OSError if it is elsewhere."""
        above, _, name = call.path(folder, address).rstrip("/").rpartition("/")
        with closing_fd(call.open_path(above or "/", os.O_DIRECTORY)) as parent:
            real = os.readlink(f"/proc/self/fd/{parent}")
            if name in ("", ".", "..") or not is_within(real, self.inside):
                raise OSError(errno.EXDEV, "outside the workspace")
            yield parent, join(relative_to(real, self.inside), name)


def _is_folder(parent: int, name: str) -> bool:
    return stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode)


def _has_room(parent: int, name: str, flags: int) -> bool:
    """Tell whether a rename with these flags can put a folder at the name."""
    if not os.fstat(parent).st_mode & stat.S_IWUSR:
        return False
    if not os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
        return not flags & RENAME_EXCHANGE
    if flags & (RENAME_NOREPLACE | RENAME_EXCHANGE):
        return bool(flags & RENAME_EXCHANGE)
    return _is_folder(parent, name) and not os.listdir(f"/proc/self/fd/{parent}/{name}")
