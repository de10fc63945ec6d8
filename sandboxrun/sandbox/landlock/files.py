"""Handlers for the paths that mounts would otherwise provide or hide: /etc, /proc, /dev/shm and new terminals.

Any other path is left to Landlock, so the command gains nothing by changing a path after we have read it.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterable, Mapping

from sandboxrun.fs.paths import is_within
from sandboxrun.linux.libc import closing_fd, memfd_create, write_all
from sandboxrun.linux.listener import Call, Handler
from sandboxrun.sandbox.landlock import processes

_SHARED_MEMORY, _TERMINALS = "/dev/shm/", "/dev/pts/"
TIOCGPTN = 0x80045430
_KEPT_FLAGS = os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND


class FileBroker:
    def __init__(self, readable: Iterable[str], texts: Mapping[str, bytes], shared_memory: str) -> None:
        """Serve the `texts` at their paths, and /dev/shm from a folder that the command may write to anyway."""
        self._texts = texts
        self._readable = tuple(map(os.path.realpath, readable))
        self._memory = os.open(shared_memory, os.O_PATH | os.O_DIRECTORY)
        self._terminals: dict[str, int] = {}  # O_PATH descriptors, which cannot reach a later pty of the same number
        self.reaper = 0
        self.handlers: dict[str, Handler] = dict.fromkeys(("open", "openat"), self._open)
        self.handlers |= dict.fromkeys(("link", "linkat"), self._link)
        self.handlers |= dict.fromkeys(("unlink", "unlinkat"), self._unlink)

    def close(self) -> None:
        for fd in (self._memory, *self._terminals.values()):
            os.close(fd)

    def _open(self, call: Call) -> int | None:
        at = call.name == "openat"
        path, flags = _path(call, at), call.number(at + 1)
        fd: int | None
        if path in self._texts and flags & os.O_ACCMODE == os.O_RDONLY and not self._is_readable(path):
            fd = _open_text(self._texts[path])
        elif path.startswith("/etc/"):  # tools skip a missing settings file, but fail on one that is denied
            return None if self._is_readable(path) else errno.ENOENT
        elif path.startswith("/proc/"):
            fd = processes.open_entry(self.reaper, call.pid, path)
        elif name := _memory_name(path):
            fd = self._open_memory(name, flags, call.number(at + 2))
        else:
            fd = self._open_terminal(path, flags & (os.O_ACCMODE | os.O_NONBLOCK) | os.O_NOCTTY)
        if fd is None:
            return None
        try:
            call.return_fd(fd, close_on_exec=bool(flags & os.O_CLOEXEC))
        finally:
            os.close(fd)
        return 0

    def _is_readable(self, path: str) -> bool:
        real = os.path.realpath(path)
        return any(is_within(real, top) for top in self._readable)

    def _open_memory(self, name: str, flags: int, mode: int) -> int:
        fd = os.open(name, flags & _KEPT_FLAGS | os.O_NOFOLLOW | os.O_NONBLOCK, mode & 0o666, dir_fd=self._memory)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise PermissionError(errno.EACCES, name)
        return fd

    def _open_terminal(self, path: str, flags: int) -> int | None:
        if path in self._terminals:
            return os.open(f"/proc/self/fd/{self._terminals[path]}", flags)
        if path != "/dev/ptmx":
            return None
        master = os.open(path, flags)
        try:
            name = _TERMINALS + str(struct.unpack("I", fcntl.ioctl(master, TIOCGPTN, bytes(4)))[0])
            held = os.open(name, os.O_PATH)
        except OSError:
            os.close(master)
            raise
        if name in self._terminals:
            os.close(self._terminals[name])
        self._terminals[name] = held
        return master

    def _link(self, call: Call) -> int | None:
        positions = (1, 3) if call.name == "linkat" else (0, 1)
        old, new = (_memory_name(_path(call, at)) for at in positions)
        if not (old and new):
            return None
        os.link(old, new, src_dir_fd=self._memory, dst_dir_fd=self._memory, follow_symlinks=False)
        return 0

    def _unlink(self, call: Call) -> int | None:
        if not (name := _memory_name(_path(call, call.name == "unlinkat"))):
            return None
        os.unlink(name, dir_fd=self._memory)
        return 0


def _open_text(content: bytes) -> int:
    with closing_fd(memfd_create("text")) as fd:
        write_all(fd, content)
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def _path(call: Call, at: int) -> str:
    try:
        return call.text(call.arguments[at])
    except OSError:  # a path that we cannot read is left to Landlock
        return ""


def _memory_name(path: str) -> str | None:
    name = path.removeprefix(_SHARED_MEMORY)
    return name if name != path and "/" not in name and name not in (".", "..") else None
