"""Reading the names in the repository's folders, and the cache that saves reading unchanged folders again."""

import marshal
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandboxrun import log
from sandboxrun.fs import clock, durable, nfs
from sandboxrun.fs.paths import join, name_of
from sandboxrun.fs.tree import FOLDER, Tree, opened
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.linux import parallel
from sandboxrun.secrets import files as secret_files
from sandboxrun.secrets import table
from sandboxrun.secrets.files import listed_among

# The inode, ctime, mode, all names, the paths of the ordinary subfolders, and the notable names, which the survey must
# inspect. Names are joined by slashes and paths by NULs, in a tuple, because marshal loads 10,000 of those in a few ms.
type Folder = tuple[int, int, int, str, str, str]


def cache_key(rules: Rules) -> str:
    """Describe all that decides which names are notable, so that a cache made under other rules is never used."""
    code = [os.stat(file) for file in (__file__, builtin.__file__, secret_files.__file__, table.__file__)]
    return repr(
        (
            os.geteuid(),
            os.getegid(),
            [rule.value for rule in rules.hide.rules],
            [(s.st_ino, s.st_ctime_ns) for s in code],
        )
    )


def load_folders(path: str, key: str | None = None) -> dict[str, Folder]:
    """Return a stored listing, or an empty one if it is missing, damaged or made under another key."""
    errors = (OSError, EOFError, ValueError, TypeError)
    with log.best_effort("load a listing", *errors), suppress(FileNotFoundError), open(path, "rb") as file:
        stored_key, folders = marshal.loads(file.read())
        if key in (None, stored_key) and isinstance(folders, dict):
            return folders
    return {}


def save_folders(path: str, cache: str, key: str, folders: dict[str, Folder]) -> None:
    durable.replace(path, marshal.dumps((key, folders)), sync=False)
    with log.best_effort("cache the listing"):
        os.link(path, path + ".shared")
        os.rename(path + ".shared", cache)


def read_folder(root: int, path: str, rules: Rules, started: int) -> Folder:
    fd = os.open(path or ".", FOLDER, dir_fd=root)
    try:
        status = os.stat(".", dir_fd=fd)  # this must fail for a folder that is readable but not searchable
        with os.scandir(fd) as scan:
            entries = list(scan)
        could_hide = rules.hide.reaches(path) or builtin.is_too_deep(path + "/" + "x" * 255)
        names, owner = [entry.name for entry in entries], _owner()
        listed, subfolders, notable = listed_among(path, names), [], []
        for entry in entries:
            is_notable = entry.name in listed or _is_notable(entry, path, owner)
            if is_notable or (could_hide and _is_hidden(rules, join(path, entry.name), entry)):
                notable.append(entry.name)
            elif entry.is_dir(follow_symlinks=False):
                subfolders.append(join(path, entry.name))
    finally:
        os.close(fd)
    # A folder changed within this clock tick could change again with the same ctime.
    ctime = 0 if clock.is_after(status.st_ctime_ns, started) else status.st_ctime_ns
    return status.st_ino, ctime, stat.S_IMODE(status.st_mode), "/".join(names), "\0".join(subfolders), "/".join(notable)


def changed_among(repo: str, folders: Mapping[str, Folder], *, or_foreign: bool = False) -> set[str]:
    """Return the folders that are no longer as they were read, and if asked also those of another user or group."""
    user, group = _owner()

    def has_changed(path: str) -> bool:
        try:
            status, folder = os.stat(path or ".", dir_fd=root, follow_symlinks=False), folders[path]
        except OSError:  # it is gone or out of reach
            return True
        is_same = folder[1] == status.st_ctime_ns and folder[0] == status.st_ino
        return not is_same or (or_foreign and (status.st_uid != user or status.st_gid != group))

    with opened(repo, FOLDER) as root:
        return set(parallel.select(has_changed, [*folders]))


def is_foreign(status: os.stat_result) -> bool:
    """Tell whether a file has another owner or group, in which case an overlay cannot write to it."""
    return (status.st_uid, status.st_gid) != _owner()


def may_lead_to_held(path: str) -> bool:
    """Tell whether the host would run what a link at this path leads to, or a part of that."""
    name, pair = name_of(path).lower(), "/".join(path.lower().split("/")[-2:])
    return builtin.is_held_name(name) or name in builtin.HELD_PARENTS or pair in builtin.HELD


def _is_notable(entry: os.DirEntry[str], folder: str, owner: tuple[int, int]) -> bool:
    name = entry.name
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:  # it was removed meanwhile
        return False
    if (status.st_uid, status.st_gid) != owner:
        return True
    if entry.is_symlink():
        if may_lead_to_held(join(folder, name)):
            return True
    elif not entry.is_file() and not entry.is_dir():
        return True
    return name == builtin.VIRTUALENV_MARK or name.startswith(nfs.REMNANT) or builtin.is_git(name)


def _is_hidden(rules: Rules, path: str, entry: os.DirEntry[str]) -> bool:
    return builtin.is_too_deep(path) or rules.hide.match(path, not entry.is_file(follow_symlinks=False)) is not None


def _owner() -> tuple[int, int]:
    return os.geteuid(), os.getegid()


def files_below(tree: Tree, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield everything but folders at or below a path, passing over what we may not read."""
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(PermissionError):
            status = None if builtin.is_too_deep(path) else tree.stat(path)
            if status and stat.S_ISDIR(status.st_mode):
                pending += [f"{path}/{name}" for name in tree.names(path) if name != ".git"]
            elif status:
                yield path, status
