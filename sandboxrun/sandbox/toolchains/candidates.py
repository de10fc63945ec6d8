"""The search of one tool folder for files that hold credentials."""

import os
import re
from collections.abc import Container, Iterator
from os.path import basename

from sandboxrun.fs.host import head
from sandboxrun.sandbox.toolchains.listings import Cache, search
from sandboxrun.secrets import files, table
from sandboxrun.secrets.detectors import find_shapes
from sandboxrun.secrets.variables import credentials_in, is_secret_variable

_GO_SETTINGS = "go.env"  # Go ships its defaults under this name, which looks like that of a secret
_MAX_FOLDERS = 2000  # for each install
MAX_BYTES = 1 << 20
_SCRIPT_BYTES = 1 << 14  # a script sets its variables at the top
# Installed packages and tests ship sample keys, which they may need.
PACKAGES = frozenset({"site-packages", "dist-packages", "node_modules", "gems"})
_SKIPPED = PACKAGES | {"test", "tests", "testdata", "fixtures", "__fixtures__", "__tests__", "spec", "__pycache__"}
_HOOKS = ("preactivate", "postactivate", "predeactivate", "postdeactivate")  # virtualenvwrapper's, for variables
_ACTIVATORS = frozenset(
    {"activate", "activate_this.py", *(f"activate.{shell}" for shell in ("bat", "csh", "fish", "nu", "ps1", "xsh"))}
)
# A variable and its value, as sh, csh, fish, Nushell, PowerShell and Python set one.
_ASSIGNMENT = (
    r"""(?:\b(?:setenv|set(?: +-\w+)+) +(\w+) +|(?:\bexport +(\w+)|\b([A-Z][A-Z0-9_]*))["'\]]* *[=:] *)"""
    r"""["']?([^\s"']+)"""
)


def credentials_below(top: str, state: str, rules: str, elsewhere: Container[str] = ()) -> Iterator[str]:
    def enters(folder: str) -> bool:
        return folder not in elsewhere and folder.rpartition("/")[2] not in _SKIPPED

    return filter(_holds_credentials, search(top, Cache(state, top, rules), _is_candidate, enters, _MAX_FOLDERS))


def holds_credentials(top: str, state: str) -> bool:
    return any(credentials_below(top, state, rules_stamp()))


def is_script_with_credentials(path: str) -> bool:
    """Tell whether a program is a script into which its user has written a credential."""
    script = head(path, _SCRIPT_BYTES)
    if not script.startswith(b"#!"):
        return False
    # In a script, a value with a bracket or without a digit is most often an expression.
    literals = (pair for pair in _assignments(script) if re.fullmatch(r"[^(\[$\d]*\d[^(\[$]*", pair[1]))
    has_credentials = find_shapes(script) or any(any(credentials_in(*pair, any_name=False)) for pair in literals)
    return bool(has_credentials) and PACKAGES.isdisjoint(os.path.realpath(path).split("/"))


def rules_stamp() -> str:
    """Return a text that changes when the code that picks the candidates does."""
    return str([os.stat(source).st_ctime_ns for source in (files.__file__, table.__file__, __file__)])


def _is_candidate(entry: os.DirEntry[str]) -> bool:
    name = entry.name
    if entry.is_dir(follow_symlinks=False):  # libraries have packages with names such as `credentials`
        return name.startswith(".") and files.is_secret_name(name)
    is_named = files.may_hold_credentials(name) or name in _HOOKS or name.lower() in _ACTIVATORS
    is_named = is_named or bool(files.kind_of(_tail(entry.path)))
    return is_named and name != _GO_SETTINGS and not entry.is_symlink()


def _holds_credentials(path: str) -> bool:
    """Judge a candidate. Content is read on every run, since an edit does not change the time of its folder."""
    name = basename(path)
    if name.lower() in _ACTIVATORS:
        return _sets_credentials(head(path, MAX_BYTES))
    if files.kind_of(tail := _tail(path)):  # a bundle of certificates must stay
        return files.is_hidden_file(tail, lambda: head(path, MAX_BYTES), "untracked")
    return True


def _tail(path: str) -> str:
    """Return as much of a path as the table of secret files looks at."""
    return "/".join(path.split("/")[-2:])


def _sets_credentials(activator: bytes) -> bool:
    added = ((name, value) for name, value in _assignments(activator) if "VIRTUAL_ENV" not in name)
    is_set = any(is_secret_variable(name) or any(credentials_in(name, value, any_name=True)) for name, value in added)
    return is_set or bool(find_shapes(activator))


def _assignments(script: bytes) -> Iterator[tuple[str, str]]:
    """Yield each variable that a script sets to a value of its own, with that value."""
    for *names, value in re.findall(_ASSIGNMENT, script.decode(errors="replace")):
        if not value.startswith(("$", "`", "(")):
            yield "".join(names), value
