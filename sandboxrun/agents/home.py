"""The private home. A kept one was written by an earlier run, so all in it is hostile."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from itertools import count

from sandboxrun.agents.profile import Seeds, expand
from sandboxrun.fs.durable import write_all
from sandboxrun.fs.lock import locked
from sandboxrun.fs.mounts import Bind, Link, Mount, Scratch
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.policy.patterns import ancestors

_MAX_SETTINGS_BYTES = 1 << 25
_LONGEST_NAME = 200


@contextmanager
def kept_home(folder: str) -> Iterator[str]:
    """The first of the folder's homes that no run is using: a live one could swap what we prepare in it."""
    with ExitStack() as stack:
        for number in count():
            slot = os.path.join(folder, str(number))
            os.makedirs(f"{slot}/home", 0o700, exist_ok=True)
            with suppress(BlockingIOError):
                stack.enter_context(locked(slot, wait=False))
                break
        os.chmod(f"{slot}/home", 0o700)
        yield f"{slot}/home"


@contextmanager
def same_sessions(folder: str, cwd: str, moved: str) -> Iterator[None]:
    """Lets an agent that files its conversations by working folder find those of `cwd` from `moved`."""
    name, alias = _filed_as(cwd), f"{folder}/{_filed_as(moved)}"
    with suppress(FileExistsError):
        os.mkdir(f"{folder}/{name}", 0o700)
    with suppress(FileExistsError):
        os.symlink(name, alias)
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(alias)


def _filed_as(path: str) -> str:
    """A long name is cut, and ends in the path's 31-fold hash in base 36."""
    units = memoryview(path.encode("utf-16-le", "surrogatepass")).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _LONGEST_NAME:
        return name
    number, digits = reduce(lambda total, unit: (total * 31 + unit) % 2**32, units, 0), ""
    number = min(number, 2**32 - number)
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_LONGEST_NAME]}-{digits}"


def clear_mount_points(home: str, inside: str, mounts: Iterable[Mount]) -> None:
    """bubblewrap follows links as it makes mount points, and at that time a link can lead to the host."""
    with Tree(home) as tree:
        for mount in mounts:
            if mount.target.startswith(inside + "/"):
                path = mount.target[len(inside) + 1 :]
                is_folder = isinstance(mount, Scratch) or (isinstance(mount, Bind) and os.path.isdir(mount.source))
                _make_way(tree, path, keep_folder=is_folder and not isinstance(mount, Link))


def seed_home(home: str, seeds: Seeds, variables: Mapping[str, str]) -> None:
    for path, settings in seeds.items():
        from sandboxrun.agents.settings import updated  # a command that is no agent has no seeds

        put_file(home, path, updated(path, get_file(home, path), expand(settings, variables)))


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
