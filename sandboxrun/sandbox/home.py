"""The command's private home. A home that an earlier run has written is untrusted throughout."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs import durable
from sandboxrun.fs.paths import ancestors, is_within_any
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.linux.mounts import SYSTEM_FOLDERS, Bind, Mount, Tmpfs
from sandboxrun.repo.state import RunFolder, home_folder

_MAX_SETTINGS_BYTES = 1 << 25


class Home(Struct, frozen=True):
    folder: str  # on the host
    inside: str  # its path in the sandbox
    variables: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    notes: tuple[str, ...] = ()  # for the summary

    @property
    def is_mounted(self) -> bool:
        return self.inside != self.folder


def home_inside(folder: str, environ: Mapping[str, str], moves: Mapping[str, str]) -> str:
    """Return the home's path inside. With mounts that is the user's own, so tools installed there keep working."""
    if moves:
        return folder
    home = home_folder(environ)
    return "/home/sandbox" if home in ("/", "/tmp") or is_within_any(home, *SYSTEM_FOLDERS, "/dev") else home


@contextmanager
def empty_home(environ: Mapping[str, str], run: RunFolder, moves: Mapping[str, str]) -> Iterator[Home]:
    os.mkdir(run.home, 0o700)
    yield Home(run.home, home_inside(run.home, environ, moves))


def clear_mount_points(home: str, inside: str, mounts: Iterable[Mount]) -> None:
    """Remove whatever is in the way of mounts in the home. bubblewrap would follow a link there to the host."""
    with Tree(home) as tree:
        for mount in mounts:
            if mount.target.startswith(inside + "/"):
                path = mount.target[len(inside) + 1 :]
                is_folder = isinstance(mount, Tmpfs) or (isinstance(mount, Bind) and os.path.isdir(mount.source))
                _clear_path(tree, path, keep_folder=is_folder)


def get_file(home: str, path: str) -> bytes | None:
    with log.best_effort(f"read {path} in the private home"), Tree(home) as tree:
        return tree.read(path, _MAX_SETTINGS_BYTES)
    return None


def put_file(home: str, path: str, content: bytes | None) -> None:
    """Replace whatever is at the path, or remove it if `content` is None. No command may be using the home."""
    with Tree(home) as tree:
        _clear_path(tree, path, keep_folder=False)
    if content is not None:
        replace_file(home, path, content)


def replace_file(home: str, path: str, content: bytes) -> None:
    """Replace a file atomically. No link is followed, so this is safe while a command runs."""
    with Tree(home) as tree:
        parent, name = tree.at(path, create=True)
        durable.replace(name, content, sync=False, dir_fd=parent)


def _clear_path(tree: Tree, path: str, *, keep_folder: bool) -> None:
    """Remove what is at the path, and any ancestor that is not a real folder. Make the kept folders accessible."""
    for step in [*reversed(list(ancestors(path))), path]:
        if not (status := tree.stat(step)):
            return
        parent, name = tree.at(step)
        if stat.S_ISDIR(status.st_mode) and (keep_folder or step != path):
            os.chmod(name, 0o700, dir_fd=parent)
        else:
            remove(name, parent)
