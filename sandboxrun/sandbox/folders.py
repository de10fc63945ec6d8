"""The system calls on files and folders that the listener holds so that we can prepare the workspace for them.

The command chooses their paths, so those are untrusted.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs.paths import is_within, join, name_of, parent_of, relative_to
from sandboxrun.linux.libc import AT_FDCWD, closing_fd
from sandboxrun.linux.listener import Answer, Call, Handler, Listener
from sandboxrun.workspace.copy_ups import are_followed
from sandboxrun.workspace.host_watch import HostWatch
from sandboxrun.workspace.live import make_movable
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.watcher import Watcher

_RENAMES = ("rename", "renameat", "renameat2")
_REMOVALS = ("unlink", "unlinkat", "rmdir")
_ATTRIBUTE_CHANGES = ("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat")
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2


def workspace_calls(repository: Repository, workspace: Workspace) -> tuple[str, ...]:
    return _undoing_calls(repository, workspace) or (_RENAMES if workspace.overlays else ())


def answer_workspace_calls(
    listener: Listener,
    repository: Repository,
    workspace: Workspace,
    view: int,
    host: HostWatch,
    watcher: Watcher | None,
) -> None:
    if workspace.overlays:
        calls = _OverlayCalls(view, repository.path, host, watcher)
        listener.handlers |= dict.fromkeys(_RENAMES, calls.on_rename) | {"utimensat": calls.on_touch}
    if watcher:
        for name in _undoing_calls(repository, workspace):
            listener.handlers[name] = partial(_after_events, watcher, listener.handlers.get(name))


def _undoing_calls(repository: Repository, workspace: Workspace) -> tuple[str, ...]:
    """Return the calls that could undo a forbidden write in a folder that is too new to be watched."""
    rules = repository.rules
    if are_followed(repository, workspace):
        return (*_RENAMES, *_REMOVALS, *_ATTRIBUTE_CHANGES)
    return (*_RENAMES, *_REMOVALS) if rules.restricts("") or not rules.discards_hidden else ()


def _after_events(watcher: Watcher, handler: Handler | None, call: Call) -> Answer:
    """Read the events so far, which makes the watcher watch the new folders, before the call goes on."""
    watcher.drain()
    return handler(call) if handler else None


class _OverlayCalls(Struct, frozen=True):
    view: int
    repo: str
    host: HostWatch
    watcher: Watcher | None

    def on_touch(self, call: Call) -> None:
        """Start to watch a file's folder before the command sets the file's times.

        Setting them copies the file to the upper layer. A watch that began later would take that copy for a write.
        """
        if self.watcher and call.arguments[1]:
            with suppress(OSError), self._parent(call, *call.arguments[:2]) as (_, path):  # the call reports the error
                self.watcher.watch(parent_of(path))

    def on_rename(self, call: Call) -> None:
        """Make a folder of the overlay movable, unless the call is going to fail anyway."""
        args = (AT_FDCWD, call.arguments[0], AT_FDCWD, call.arguments[1]) if call.name == "rename" else call.arguments
        flags = args[4] if call.name == "renameat2" else 0
        try:  # most renames save a file, and their name alone shows that
            if flags & RENAME_EXCHANGE or self.host.has_folder_named(name_of(call.text(args[1]).rstrip("/"))):
                self._prepare(call, args, flags)
        except OSError as error:  # the call reports it
            log.debug(f"could not prepare a rename: {error}")

    def _prepare(self, call: Call, args: Sequence[int], flags: int) -> None:
        with self._parent(call, args[0], args[1]) as (parent, old):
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
            if name in ("", ".", "..") or not is_within(real, self.repo):
                raise OSError(errno.EXDEV, "outside the workspace")
            yield parent, join(relative_to(real, self.repo), name)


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
