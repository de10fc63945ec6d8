"""Finding the credentials that lie deep in the tool folders and package caches that a run is shown."""

import math
import os
import re
from collections.abc import Iterator, Mapping

from sandboxrun.fs.host import head, names_in
from sandboxrun.sandbox.toolchains.candidates import MAX_BYTES, PACKAGES, credentials_below, rules_stamp
from sandboxrun.sandbox.toolchains.installs import NIX_STORE
from sandboxrun.sandbox.toolchains.listings import Cache, search, stamp_of
from sandboxrun.sandbox.toolchains.view import VisibleTools

NPM_CACHE = ".npm/_cacache"


def find_credentials(view: VisibleTools, caches: Mapping[str, str]) -> Iterator[str]:
    """Yield the paths to hide in what the view shows and in the caches, which are keyed by their place in a home."""
    rules = rules_stamp()
    elsewhere = view.hidden | view.shown | {view.repo, view.state}  # each folder that is shown has its own search

    for top in view.shown:
        if top != NIX_STORE and PACKAGES.isdisjoint(top.split("/")) and os.path.isdir(top):
            yield from credentials_below(top, view.state, rules, elsewhere)
    if NPM_CACHE in caches:
        yield from _npm_entries(caches[NPM_CACHE], view.state, rules)


def _npm_entries(cache: str, state: str, rules: str) -> list[str]:
    """Return the files of npm's index whose URL holds a login. Each file is about one URL, which never changes.

    The index has a folder for nearly every URL. npm passes each download through `tmp`, so while that and the top
    of the index are unchanged, the last answer stands.
    """
    indexes = sorted(f"{cache}/{name}" for name in names_in(cache) if name.startswith("index-v"))
    tops = [f"{cache}/tmp", *indexes, *sorted(f"{index}/{name}" for index in indexes for name in names_in(index))]
    stamps = [stamp_of(folder) for folder in tops]
    answer = Cache(state, f"the logins in {cache}", rules)
    if all(stamps) and (last := answer.load(tuple[list[int], list[str]])) and last[0] == stamps:
        return last[1]
    found = [path for top in indexes for path in search(top, Cache(state, top, rules), _names_a_login, bool, math.inf)]
    if all(stamps):
        answer.save((stamps, found))
    return found


def _names_a_login(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and re.search(rb'https?://[^/\s"@]+@', head(entry.path, MAX_BYTES)) is not None
