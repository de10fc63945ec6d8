"""Looking at the host's own files and programs. Unlike `Tree`, these functions follow links."""

import ctypes
import os
import pwd
import struct
from collections.abc import Iterator, Mapping

from sandboxrun import log
from sandboxrun.errors import CommandNotFound, CommandNotRunnable
from sandboxrun.fs.paths import Resolution, resolve
from sandboxrun.fs.tree import opened
from sandboxrun.linux import libc

STATX_INO, STATX_BTIME, _STATX_SIZE = 0x100, 0x800, 256


def on_path(name: str, environ: Mapping[str, str], cwd: str = "/") -> Iterator[str]:
    for folder in environ.get("PATH", os.defpath).split(":"):
        path = os.path.join(cwd, folder, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            yield path


def trusted_program(name: str, environ: Mapping[str, str], repo: str) -> str | None:
    """Find a program to run outside the sandbox. Skip those in the repository, where a run could have put them."""
    for path in on_path(name, environ):
        places = (os.path.realpath(path), os.path.realpath(os.path.dirname(path)) + "/")
        if not any(place.startswith(repo + "/") for place in places):
            return path
    return None


def head(path: str, size: int) -> bytes:
    """Return the first bytes of a regular file, or no bytes if the path is anything else or cannot be read."""
    if os.path.isfile(path):
        with log.best_effort(f"read {path}"), opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
            return os.read(fd, size)
    return b""


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and head(path, 4).startswith((b"#!", b"\x7fELF"))


def find_command(name: str, environ: Mapping[str, str], cwd: str) -> str:
    if "/" not in name:
        for path in on_path(name, environ, cwd) if name else ():
            return os.path.abspath(path)
        hint = "there is no shell: use `-- sh -c '...'`" if " " in name else "install it, or add its folder to PATH"
        raise CommandNotFound(f"{name}: command not found", hint)
    path = os.path.abspath(os.path.join(cwd, name))
    if not os.path.exists(path):
        raise CommandNotFound(f"{name}: no such file", "check the path")
    if os.path.isdir(path) or not os.access(path, os.X_OK):
        hint = "give it execute permission, or name its interpreter"
        raise CommandNotRunnable(f"{name}: not an executable file", hint)
    return path


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # callers probe many folders that are missing or private
        return []


def resolve_on_host(path: str) -> Resolution:
    """Resolve a path from `/`. The paths in the result lack their leading slash."""
    return resolve(path, lambda step: os.readlink(f"/{step}") if os.path.islink(f"/{step}") else None)


def real_path_and_links(path: str) -> tuple[str | None, dict[str, str]]:
    """Return the real path, or None if nothing is there, and the text of each link on the way."""
    found = resolve_on_host(path)
    exists = found.path and os.path.exists(f"/{found.path}")
    return f"/{found.path}" if exists else None, {f"/{link}": text for link, text in found.links.items()}


def login_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def identity_of(folder: str) -> str:
    """Return a name that stays the same when a folder is renamed, and differs for one that reuses its inode."""
    status = ctypes.create_string_buffer(_STATX_SIZE)
    libc.call("statx", libc.AT_FDCWD, os.fsencode(folder), 0, STATX_INO | STATX_BTIME, status)
    (inode,), (seconds, nanoseconds) = struct.unpack_from("Q", status, 32), struct.unpack_from("qI", status, 80)
    return f"{inode}-{seconds}.{nanoseconds}" if seconds else ""
