"""Paths as text, and the one resolver of symbolic links. Nothing here touches a file by itself.

A relative path has no leading or trailing slash, and "" is the top of its tree.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from msgspec import Struct

_MAX_LINKS = 40  # the kernel gives up after this many too


class Resolution(Struct, frozen=True):
    """Where a path leads, and how it gets there. All paths are relative to the root."""

    path: str | None  # None if a link leads out of the root, or the links never end
    visited: tuple[str, ...]  # every path on the way, in order
    links: dict[str, str]  # the text of each link among them
    is_loop: bool = False


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders above a path, nearest first, without the top."""
    while path := parent_of(path):
        yield path


def mount_point_of(path: str, points: Container[str]) -> str:
    """Return the mount point among `points` that is nearest at or above an absolute path."""
    return next((folder for folder in (path, *ancestors(path)) if folder in points), "/")


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")


def is_within_any(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def relative_to(path: str, folder: str) -> str:
    """Return the rest of a path that lies within the folder."""
    return path[len(folder) :].lstrip("/")


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out each path that lies below another one, and sort the rest."""
    found = set(paths)
    return sorted(path for path in found if found.isdisjoint(ancestors(path)))


def relocated(text: str, moves: Mapping[str, str]) -> str:
    """Rewrite each path in the text that lies below a key of `moves`, so that it lies below that key's value."""
    if not any(old in text for old in moves):
        return text
    olds = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    return re.sub(rf"(?:(?<![\w./-])|(?<=://))(?:{olds})(?![\w.-])", lambda found: moves[found[0]], text)


def resolve(path: str, read_link: Callable[[str], str | None], root: str = "", start: str = "") -> Resolution:
    """Follow every link in a path, beginning in the folder `start`. A name that does not exist is passed through.

    `root` is the absolute path of the tree, or "" for the whole machine. `read_link` returns the text of the link at
    a path of that tree, or None where there is no link.
    """
    here, pending, followed = start, path.split("/")[::-1], 0
    visited: list[str] = []
    links: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if (name == ".." and root and not here) or followed > _MAX_LINKS:
            return Resolution(None, tuple(visited), links, followed > _MAX_LINKS)
        if name not in ("", "."):
            here = parent_of(here) if name == ".." else join(here, name)
        if here:
            visited.append(here)
        if name not in ("", ".", "..") and (text := read_link(here)) is not None:
            links[here], here, followed = text, parent_of(here), followed + 1
            if text.startswith("/"):
                here = ""
                text = relative_to(text, root) if is_within(text, root) else ".."
            pending += text.split("/")[::-1]
    return Resolution(here, tuple(visited), links)
