"""Finding files as their reader would: through every link."""

import re
from collections.abc import Iterable, Iterator, Set
from typing import Protocol

from msgspec import Struct

from sandboxrun.judge.changes import Entry
from sandboxrun.policy.patterns import is_within
from sandboxrun.policy.text import composed

_MAX_LINKS = 40


class State(Protocol):
    """The repository before or after the changes. These paths lead through no link."""

    root: str

    def lookup(self, path: str) -> Entry | None: ...
    def names(self, folder: str) -> Iterable[str]: ...
    def read(self, path: str) -> bytes: ...


class Target(Struct, frozen=True):
    path: str | None  # None where a link leaves the repository, or never ends
    entry: Entry | None
    visited: tuple[str, ...]  # every path on the way


def resolve(state: State, path: str, start: str = "") -> Target:
    here, pending, followed = start.split("/") if start else [], path.split("/")[::-1], 0
    visited: list[str] = []
    while pending:
        name = pending.pop()
        if name in ("", "."):
            continue
        if (name == ".." and not here) or followed > _MAX_LINKS:
            return Target(None, None, tuple(visited))
        here = here[:-1] if name == ".." else [*here, name]
        visited.append("/".join(here))
        entry = state.lookup(visited[-1])
        if entry and entry.kind == "symlink":
            target, here, followed = entry.content, here[:-1], followed + 1
            if target.startswith("/"):
                target, here = target.removeprefix(state.root) if is_within(target, state.root) else "..", []
            pending += target.split("/")[::-1]
        elif entry is None or (pending and entry.kind != "dir"):
            return Target(visited[-1], None, tuple(visited))
    return Target("/".join(here), state.lookup("/".join(here)), tuple(visited))


def matching(state: State, patterns: Iterable[str], changed: Set[str] = frozenset()) -> set[str]:
    """The paths that match, by the names under which they match. A way through a changed path counts on its own."""
    return {path for pattern in patterns for path in _walk(state, _components(state, pattern), changed)}


def _components(state: State, pattern: str) -> list[str]:
    names = pattern.strip("/").removeprefix("./").split("/")
    entry = None if "*" in pattern else resolve(state, pattern).entry
    if pattern.endswith("/") or (entry and entry.kind == "dir"):
        names.append("**")
    return [*names, "*"] if names[-1] == "**" else names


def _walk(state: State, names: list[str], changed: Set[str]) -> Iterator[str]:
    wildcards = [re.compile(".*".join(map(re.escape, name.split("*"))), re.DOTALL) for name in names]
    accented = [re.compile(composed(wildcard.pattern), re.DOTALL) for wildcard in wildcards]
    pending, seen = [("", "", 0, False)], set()
    for prefix, folder, index, is_changed in pending:
        if (folder, index, is_changed) in seen:  # this is what ends a loop of links
            continue
        seen.add((folder, index, is_changed))
        wanted = names[index]
        if wanted == "**":
            pending.append((prefix, folder, index + 1, is_changed))
        is_exact = "*" not in wanted and wanted.isascii()
        for name in [wanted] if is_exact else sorted(set(state.names(folder)) - {".git"}):
            is_wanted = wildcards[index].fullmatch(name) or accented[index].fullmatch(composed(name))
            if not is_wanted or not state.lookup(f"{folder}/{name}".lstrip("/")):
                continue
            target = resolve(state, name, folder)
            is_folder = target.entry is not None and target.entry.kind == "dir"
            is_new_way = not changed.isdisjoint(target.visited)
            if index == len(names) - 1:
                yield from () if is_folder and "*" in wanted else [prefix + name]
            elif is_folder and target.path is not None:
                pending.append((f"{prefix}{name}/", target.path, index + (wanted != "**"), is_changed or is_new_way))
            elif target.path is None and is_new_way:
                yield prefix + name  # anything could lie behind it
