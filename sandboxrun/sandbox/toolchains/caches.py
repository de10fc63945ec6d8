"""The host's package caches: finding them, and letting a run start with their content."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec import Struct

from sandboxrun.fs.tree import Tree
from sandboxrun.linux.mounts import RUNTIME_FOLDER
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.sandbox.toolchains.places import locate, matching
from sandboxrun.sandbox.toolchains.profile import PackageCache, Toolchain
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system

READ_ONLY_CACHES = f"{RUNTIME_FOLDER}/caches"


class HostCache(Struct, frozen=True):
    place: str  # in the private home
    real: str
    rules: PackageCache
    toolchain: Toolchain


def find_caches(view: VisibleTools, environ: Mapping[str, str]) -> Iterator[HostCache]:
    for toolchain in view.toolchains:
        for place, rules in toolchain.caches.items():
            for _, path in locate(toolchain, place, view.home, environ):
                real = view.follow(path) if os.path.isdir(path) else None
                if real and view.may_show(real) and not is_system(real) and os.access(real, os.R_OK | os.X_OK):
                    view.hidden.update(f"{real}/{name}" for name in rules.secrets if "*" not in name)
                    view.hidden.update(matching(real, rules.secrets))
                    yield HostCache(place, real, rules, toolchain)


def link_files(cache: HostCache, part: str, shown_at: str, home: str, hidden: set[str]) -> None:
    """Give the private home a link to each file in a part of a cache, which the command finds at `shown_at`."""
    from sandboxrun.fs.copying import copy_file

    copied = cache.rules.without_overlay.copy if cache.rules.without_overlay else ()
    with Tree(home) as tree:
        for folder, subfolders, names in os.walk(cache.real + part):
            subfolders[:] = [name for name in subfolders if f"{folder}/{name}" not in hidden]
            below = folder.removeprefix(cache.real)
            for name in (name for name in names if f"{folder}/{name}" not in hidden):
                with suppress(OSError):  # a kept home has its own file there, or the host has removed this one
                    parent, _ = tree.at(f"{cache.place}{below}/{name}", create=True)
                    with suppress(FileNotFoundError):
                        os.readlink(name, dir_fd=parent)  # an earlier run's link may lead elsewhere
                        os.unlink(name, dir_fd=parent)
                    if any(matches_wildcards(pattern, f"{below}/{name}"[1:]) for pattern in copied):
                        copy_file((None, f"{folder}/{name}"), (parent, name))
                    else:
                        os.symlink(f"{shown_at}{below}/{name}", name, dir_fd=parent)
