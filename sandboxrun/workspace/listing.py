"""Every folder of the repository with the names in it. A cache spares reading folders that have not changed."""

import marshal
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from sandboxrun.fs import clock, durable
from sandboxrun.fs.paths import join
from sandboxrun.fs.tree import FOLDER, Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.secrets import files as secret_files
from sandboxrun.secrets.files import is_secret_name, is_suspect_name

# inode, ctime, mode, all names, the plain subfolders' paths, the names that need a closer look. Names are joined by
# slashes and paths by NULs, in a bare tuple, because marshal loads 10,000 of those in a few milliseconds.
Folder = tuple[int, int, int, str, str, str]
_SAMPLED_FILES = 1000
_TOLERATED = 100  # reading one folder in so many again is cheaper than writing the cache


class ListingFiles(Struct, frozen=True):
    cache: str  # shared by the repository's runs
    own: str  # this run's listing, which a scan after a crash needs; usually the same file


class Listing(Struct):
    folders: dict[str, Folder] = {}
    fresh: dict[str, Folder] = {}  # those that differ from the run's own file
    closed: list[str] = []  # cannot be listed, or past the limits, so nobody knows what they hold
    foreign: str | None = None  # a folder of another user or group


def split(names: str) -> list[str]:
    return names.split("/") if names else []


def list_repository(
    repo: str, rules: Rules, files: ListingFiles, started: int, enters: Callable[[str], bool]
) -> Listing:
    """`enters` is asked about each notable name, on every run, and says whether to list it as a folder."""
    key = _cache_key(rules)
    with suppress(OSError):
        os.link(files.cache, files.own)
    known = load_folders(files.own, key)
    listing = Listing()
    owner = (os.geteuid(), os.getegid())
    root = os.open(repo, FOLDER)
    pending = [""]
    try:
        for path in pending:
            try:
                status = os.stat(path or ".", dir_fd=root, follow_symlinks=False)
                folder = known.get(path)
                if folder is None or folder[1] != status.st_ctime_ns or folder[0] != status.st_ino:
                    folder = listing.fresh[path] = _read_folder(root, path, rules, started)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                listing.closed.append(path)
                continue
            listing.folders[path] = folder
            if (status.st_uid, status.st_gid) != owner:
                listing.foreign = path or "."
            if folder[4]:
                pending += folder[4].split("\0")
            if folder[5]:
                pending += filter(enters, [join(path, name) for name in folder[5].split("/")])
    finally:
        os.close(root)
    if len(listing.fresh) > len(known) // _TOLERATED or known.keys() != listing.folders.keys():
        listing.fresh = {}
        durable.replace(files.own, marshal.dumps((key, listing.folders)), sync=False)
        with suppress(OSError):
            os.link(files.own, files.own + ".shared")
            os.rename(files.own + ".shared", files.cache)
    return listing


def _cache_key(rules: Rules) -> str:
    """All that decides which names are notable, so that a cache made under other rules is never believed."""
    code = [os.stat(file) for file in (__file__, builtin.__file__, secret_files.__file__)]
    return repr((os.geteuid(), [rule.value for rule in rules.hide.rules], [(s.st_ino, s.st_ctime_ns) for s in code]))


def load_folders(path: str, key: str | None = None) -> dict[str, Folder]:
    with suppress(OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
        stored_key, folders = marshal.loads(file.read())
        if key in (None, stored_key):
            return dict(folders)
    return {}


def _read_folder(root: int, path: str, rules: Rules, started: int) -> Folder:
    fd = os.open(path or ".", FOLDER, dir_fd=root)
    try:
        status = os.stat(".", dir_fd=fd)  # fails, as it should, where names can be read but not reached
        with os.scandir(fd) as scan:
            entries = list(scan)
        could_hide = rules.hide.reaches(path) or builtin.is_too_deep(path + "/" + "x" * 255)
        subfolders, notable = [], []
        for entry in entries:
            if _is_notable(entry) or (could_hide and _is_hidden(rules, join(path, entry.name), entry)):
                notable.append(entry.name)
            elif entry.is_dir(follow_symlinks=False):
                subfolders.append(join(path, entry.name))
    finally:
        os.close(fd)
    # A folder changed within this clock tick could change again with the same ctime.
    ctime = 0 if clock.is_after(status.st_ctime_ns, started) else status.st_ctime_ns
    names = "/".join([entry.name for entry in entries])
    return status.st_ino, ctime, stat.S_IMODE(status.st_mode), names, "\0".join(subfolders), "/".join(notable)


def _is_notable(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    if entry.is_symlink():
        if name.lower() in builtin.HELD or name.lower() in builtin.HELD_PARENTS or name == "workflows":
            return True
    elif not entry.is_file() and not entry.is_dir():
        return True
    return name == builtin.VIRTUALENV_MARK or builtin.is_git(name) or is_secret_name(name) or is_suspect_name(name)


def _is_hidden(rules: Rules, path: str, entry: os.DirEntry[str]) -> bool:
    return builtin.is_too_deep(path) or rules.hide.match(path, not entry.is_file(follow_symlinks=False)) is not None


def foreign_file(repo: str, folders: dict[str, Folder]) -> str | None:
    """One of another user or group, among the files nearest the top. In a small repository that is all of them."""
    owner = (os.geteuid(), os.getegid())
    paths = (join(folder, name) for folder, entry in folders.items() for name in split(entry[3]))
    with Tree(repo) as tree:
        root = tree.folder("")
        for path in islice(paths, _SAMPLED_FILES):
            try:
                status = os.stat(path, dir_fd=root, follow_symlinks=False)
            except OSError:
                continue
            if (status.st_uid, status.st_gid) != owner:
                return path
    return None
