"""Starting a run with the content of a package cache where there is no overlay."""

import os
import re
from contextlib import suppress

from sandboxrun import log
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.tree import Tree
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.sandbox.toolchains.installs import HostCache
from sandboxrun.sandbox.toolchains.view import VisibleTools

_MAX_BYTES = 1 << 25


def link_files(cache: HostCache, part: str, shown_at: str, home: str, view: VisibleTools) -> None:
    """Give the private home a link to each file in a part of a cache, which the command finds at `shown_at`."""
    copied = cache.rules.without_overlay.copy if cache.rules.without_overlay else ()
    hidden, named = view.hidden, _names_in_records(cache, view.repo)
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
                    if name in named or any(matches_wildcards(pattern, f"{below}/{name}"[1:]) for pattern in copied):
                        copy_file((None, f"{folder}/{name}"), (parent, name))
                    else:
                        os.symlink(f"{shown_at}{below}/{name}", name, dir_fd=parent)


def _names_in_records(cache: HostCache, repo: str) -> set[str]:
    """Return the file names in the project's records of the cache. Yarn cannot load an archive through a link."""
    names: set[str] = set()
    with Tree(repo) as tree:
        for path in cache.rules.named_in:
            with log.best_effort(f"read {path}"):
                names.update(re.findall(r"""/([^/\s"']+)""", os.fsdecode(tree.read(path, _MAX_BYTES) or b"")))
    return names
