"""Where the paths of a toolchain's profile are on this host."""

import os
from collections.abc import Iterable, Iterator, Mapping

from sandboxrun.fs.host import names_in
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.sandbox.toolchains.profile import Toolchain

_XDG = {".cache": ("XDG_CACHE_HOME",), ".config": ("XDG_CONFIG_HOME",), ".local/share": ("XDG_DATA_HOME",)}


def locate(toolchain: Toolchain, place: str, home: str, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what exists of a path in a home: its usual place there, and where the user's variables have moved it."""
    top, moved = "", home
    for folder, names in (*_XDG.items(), *toolchain.moved_by.items()):
        if len(folder) >= len(top) and f"{place}/".startswith(f"{folder}/"):
            for name in reversed(names):
                if value := environ.get(name):
                    top, moved = folder, os.path.join(home, value.partition(":")[0])
    for path in matching(moved, [place[len(top) :].lstrip("/")]):
        yield (top + path[len(moved) :]).lstrip("/"), path


def matching(folder: str, patterns: Iterable[str]) -> Iterator[str]:
    """Yield the paths below a folder that exist and match a pattern, in which * stands for any part of one name."""
    for pattern in patterns:
        if "*" not in pattern:
            if os.access(path := f"{folder}/{pattern}" if pattern else folder, os.F_OK):
                yield path
            continue
        above = pattern[: pattern.rfind("/", 0, pattern.index("*")) + 1]
        wanted, _, rest = pattern[len(above) :].partition("/")
        for name in names_in(f"{folder}/{above}"):
            if matches_wildcards(wanted, name):
                yield from matching(f"{folder}/{above}{name}", [rest])


def secret_paths(toolchains: Iterable[Toolchain], home: str, environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the real path of each secret that the profiles name, both where it was moved to and at its usual place."""
    for toolchain in toolchains:
        moved = (path for place in toolchain.secrets for _, path in locate(toolchain, place, home, environ))
        yield from map(os.path.realpath, {*moved, *matching(home, toolchain.secrets)})
