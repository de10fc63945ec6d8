"""The private home. A kept one was written by an earlier run, so all in it is hostile."""

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

from sandboxrun.agents.profile import Profile
from sandboxrun.fs.durable import write_all
from sandboxrun.fs.lock import locked
from sandboxrun.fs.mounts import Bind, Link, Mount, Scratch
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.policy.patterns import ancestors

_MAX_SETTINGS_BYTES = 1 << 25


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


def clear_mount_points(home: str, inside: str, mounts: Iterable[Mount]) -> None:
    """bubblewrap follows links as it makes mount points, and at that time a link can lead to the host."""
    with Tree(home) as tree:
        for mount in mounts:
            if mount.target.startswith(inside + "/"):
                path = mount.target[len(inside) + 1 :]
                is_folder = isinstance(mount, Scratch) or (isinstance(mount, Bind) and os.path.isdir(mount.source))
                _make_way(tree, path, keep_folder=is_folder and not isinstance(mount, Link))


def seed_home(home: str, profile: Profile, variables: Mapping[str, str]) -> None:
    with Tree(home) as tree:
        for path, settings in profile.home.items():
            present: Any = {}
            with suppress(OSError, ValueError, RecursionError):
                present = json.loads(tree.read(path, _MAX_SETTINGS_BYTES) or b"{}")
            _make_way(tree, path, keep_folder=False)
            parent, name = tree.at(path, create=True)
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            write_all(fd, json.dumps(_merged(present, settings, variables), indent=2).encode())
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


def _merged(present: Any, wanted: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(wanted, dict):
        merged = dict(present) if isinstance(present, dict) else {}
        for key, value in wanted.items():
            name = expand(key, variables)
            merged[name] = _merged(merged.get(name), value, variables)
        return merged
    if isinstance(wanted, tuple):
        return [_merged(None, item, variables) for item in wanted]
    return expand(wanted, variables) if isinstance(wanted, str) else wanted


def expand(text: str, variables: Mapping[str, str]) -> str:
    for name, value in variables.items():
        text = text.replace(f"${{{name}}}", value)
    return text
