"""The command's private home. A kept one was written by an earlier run, so everything in it is hostile."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec import Struct

from sandboxrun.fs.paths import ancestors, is_within_any
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.linux.libc import write_all
from sandboxrun.linux.mounts import SYSTEM, Bind, Link, Mount, Scratch
from sandboxrun.repo.state import RunFolder, home_folder

_MAX_SETTINGS_BYTES = 1 << 25


class Home(Struct, frozen=True):
    folder: str  # on the host
    inside: str  # its path in the sandbox
    variables: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    notes: tuple[str, ...] = ()  # for the summary


def home_inside(folder: str, environ: Mapping[str, str], moves: Mapping[str, str]) -> str:
    """A back end with mounts shows the home at the user's own path, so that tools installed there find themselves."""
    if moves:
        return folder
    home = home_folder(environ)
    return "/home/sandbox" if home in ("/", "/tmp") or is_within_any(home, *SYSTEM, "/dev") else home


@contextmanager
def empty_home(environ: Mapping[str, str], run: RunFolder, moves: Mapping[str, str]) -> Iterator[Home]:
    os.mkdir(run.home, 0o700)
    yield Home(run.home, home_inside(run.home, environ, moves))


def clear_mount_points(home: str, inside: str, mounts: Iterable[Mount]) -> None:
    """bubblewrap follows links as it makes mount points, and at that time a link can lead to the host."""
    with Tree(home) as tree:
        for mount in mounts:
            if mount.target.startswith(inside + "/"):
                path = mount.target[len(inside) + 1 :]
                is_folder = isinstance(mount, Scratch) or (isinstance(mount, Bind) and os.path.isdir(mount.source))
                _make_way(tree, path, keep_folder=is_folder and not isinstance(mount, Link))


def get_file(home: str, path: str) -> bytes | None:
    with suppress(OSError), Tree(home) as tree:
        return tree.read(path, _MAX_SETTINGS_BYTES)
    return None


def put_file(home: str, path: str, content: bytes | None) -> None:
    """Replace whatever is at the path; with None, by nothing. Only for a home that no command is using."""
    with Tree(home) as tree:
        _make_way(tree, path, keep_folder=False)
    if content is not None:
        swap_file(home, path, content)


def swap_file(home: str, path: str, content: bytes) -> None:
    """Write a file whole. It follows no link, so it is safe while a command runs."""
    with Tree(home) as tree:
        parent, name = tree.at(path, create=True)
        draft = f".{os.urandom(8).hex()}.tmp"
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            write_all(fd, content)
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            os.unlink(draft, dir_fd=parent)
            raise
        finally:
            os.close(fd)


def _make_way(tree: Tree, path: str, *, keep_folder: bool) -> None:
    """Leave only real, open folders on the way to the path, and nothing else at it."""
    for step in [*reversed(list(ancestors(path))), path]:
        if not (status := tree.stat(step)):
            return
        parent, name = tree.at(step)
        if stat.S_ISDIR(status.st_mode) and (keep_folder or step != path):
            os.chmod(name, 0o700, dir_fd=parent)
        else:
            remove(name, parent)
