"""Finding the credentials that lie deep in the tool folders and package caches that a run is shown."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from os.path import basename

from sandboxrun.fs.host import head, names_in
from sandboxrun.sandbox.toolchains.installs import GO_SETTINGS, NIX_STORE
from sandboxrun.sandbox.toolchains.listings import Cache, search, stamp_of
from sandboxrun.sandbox.toolchains.view import VisibleTools
from sandboxrun.secrets import files, table
from sandboxrun.secrets.detectors import find_shapes
from sandboxrun.secrets.variables import credentials_in, is_secret_variable

NPM_CACHE = ".npm/_cacache"
MAX_FOLDERS = 2000  # for each install
_MAX_BYTES = 1 << 20
# Installed packages and tests ship sample keys, which they may need.
_PACKAGES = frozenset({"site-packages", "dist-packages", "node_modules", "gems"})
_SKIPPED = _PACKAGES | {"test", "tests", "testdata", "fixtures", "__fixtures__", "__tests__", "spec", "__pycache__"}
_HOOKS = ("preactivate", "postactivate", "predeactivate", "postdeactivate")  # virtualenvwrapper's, for variables
_ACTIVATORS = frozenset(
    {"activate", "activate_this.py", *(f"activate.{shell}" for shell in ("bat", "csh", "fish", "nu", "ps1", "xsh"))}
)
# A variable and its value, as sh, csh, fish, Nushell, PowerShell and Python set one.
_ASSIGNMENT = (
    r"""(?:\b(?:setenv|set(?: +-\w+)+) +(\w+) +|(?:\bexport +(\w+)|\b([A-Z][A-Z0-9_]*))["'\]]* *[=:] *)"""
    r"""["']?([^\s"']+)"""
)


def find_credentials(view: VisibleTools, caches: Mapping[str, str]) -> Iterator[str]:
    """Yield the paths to hide in what the view shows and in the caches, which are keyed by their place in a home."""
    rules = _rules()
    elsewhere = view.hidden | view.shown | {view.repo, view.state}  # each folder that is shown has its own search

    def enters(folder: str) -> bool:
        return folder not in elsewhere and folder.rpartition("/")[2] not in _SKIPPED

    for top in view.shown:
        if top != NIX_STORE and _PACKAGES.isdisjoint(top.split("/")) and os.path.isdir(top):
            found = search(top, Cache(view.state, top, rules), _is_candidate, enters, MAX_FOLDERS)
            yield from filter(_holds_credentials, found)
    if NPM_CACHE in caches:
        yield from _npm_entries(caches[NPM_CACHE], view.state, rules)


def holds_credentials(view: VisibleTools, top: str) -> bool:
    """Tell whether the search that a tool's folder gets finds anything in this one."""
    cache = Cache(view.state, top, _rules())
    found = search(top, cache, _is_candidate, lambda folder: basename(folder) not in _SKIPPED, MAX_FOLDERS)
    return any(map(_holds_credentials, found))


def _rules() -> str:
    return str([os.stat(source).st_ctime_ns for source in (files.__file__, table.__file__, __file__)])


def _is_candidate(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    if entry.is_dir(follow_symlinks=False):  # libraries have packages with names such as `credentials`
        return name.startswith(".") and files.is_secret_name(name)
    is_named = files.may_hold_credentials(name) or name in _HOOKS or name.lower() in _ACTIVATORS
    is_named = is_named or bool(files.kind_of(_tail(entry.path)))
    return is_named and name != GO_SETTINGS and not entry.is_symlink()


def _holds_credentials(path: str) -> bool:
    """Judge a candidate. Content is read on every run, since an edit does not change the time of its folder."""
    name = basename(path)
    if name.lower() in _ACTIVATORS:
        return _sets_credentials(head(path, _MAX_BYTES))
    if files.kind_of(tail := _tail(path)):  # a bundle of certificates must stay
        return files.is_hidden_file(tail, lambda: head(path, _MAX_BYTES), "untracked")
    return True


def _tail(path: str) -> str:
    """Return as much of a path as the table of secret files looks at."""
    return "/".join(path.split("/")[-2:])


def _sets_credentials(script: bytes) -> bool:
    for *names, value in re.findall(_ASSIGNMENT, script.decode(errors="replace")):
        name = "".join(names)
        if "VIRTUAL_ENV" in name or value.startswith(("$", "`", "(")):
            continue
        if is_secret_variable(name) or any(credentials_in(name, value, any_name=True)):
            return True
    return bool(find_shapes(script))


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
    return entry.is_file() and re.search(rb'https?://[^/\s"@]+@', head(entry.path, _MAX_BYTES)) is not None
