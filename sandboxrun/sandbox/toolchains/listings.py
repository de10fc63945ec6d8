"""Searching large folders of the host for certain files, without listing again the folders that have not changed."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import Damaged, HostError
from sandboxrun.fs import stored

_SETTLED_NS = 2_000_000_000  # a folder that changed just now could change again and keep its time
_FEWEST_CACHED = 16  # fewer folders are as quick to list as to look up


class Listing(Struct, frozen=True, array_like=True):
    stamp: int
    folders: list[str]
    picked: list[str]


class Cache(Struct, frozen=True):
    """One file in the state folder. Its value is forgotten when `rules`, which stands for how it was made, changes."""

    state: str
    subject: str
    rules: str = ""

    def load[T](self, kind: type[T]) -> T | None:
        if os.path.exists(self._path):
            with log.best_effort(f"read what is known of {self.subject}", OSError, Damaged, HostError):
                rules, value = stored.load(self._path, tuple[str, kind])  # type: ignore[valid-type]
                return value if rules == self.rules else None
        return None

    def save(self, value: object) -> None:
        with log.best_effort(f"save what is known of {self.subject}"):
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            stored.save(self._path, (self.rules, value), sync=False)

    @property
    def _path(self) -> str:
        return f"{self.state}/tool-listings/{hashlib.sha256(os.fsencode(self.subject)).hexdigest()[:20]}.json"


def stamp_of(path: str) -> int:
    """Return a number that changes when the folder's names do, or 0 if the folder is missing or has just changed."""
    try:
        changed = os.lstat(path).st_ctime_ns
    except OSError:  # callers probe folders that are missing or private
        return 0
    return changed if time.time_ns() - changed > _SETTLED_NS else 0


def search(
    top: str, cache: Cache, picks: Callable[[os.DirEntry[str]], bool], enters: Callable[[str], bool], limit: float
) -> list[str]:
    """Return the paths that `picks` accepts, from at most `limit` folders, the nearest first. No link is followed."""
    known = cache.load(dict[str, Listing]) or {}
    listings: dict[str, Listing] = {}
    pending = [top]
    for folder in pending:
        if len(listings) >= limit:
            log.debug(f"searched only the first {limit} folders of {top}")
            break
        stamp, listing = stamp_of(folder), known.get(folder)
        if not (stamp and listing and listing.stamp == stamp):
            listing = _listing(folder, stamp, picks)
        listings[folder] = listing
        if listing.folders:
            pending += filter(enters, _paths(folder, listing.folders))
    if len(listings) >= _FEWEST_CACHED and listings != known:
        cache.save(listings)
    return [path for folder, listing in listings.items() if listing.picked for path in _paths(folder, listing.picked)]


def _listing(folder: str, stamp: int, picks: Callable[[os.DirEntry[str]], bool]) -> Listing:
    folders, picked = [], []
    with log.best_effort(f"list {folder}"), os.scandir(folder) as entries:
        for entry in entries:
            if picks(entry):
                picked.append(entry.name)
            elif entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
        return Listing(stamp, sorted(folders), picked)
    return Listing(0, folders, picked)


def _paths(folder: str, names: Iterable[str]) -> list[str]:
    return [f"{folder}/{name}" for name in names]
