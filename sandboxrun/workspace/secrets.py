"""What the hidden env files define, and whether the command could have read a value elsewhere."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from sandboxrun.fs.tree import Tree
from sandboxrun.policy.builtin import is_git, is_secret_name
from sandboxrun.policy.text import CURLY_QUOTES
from sandboxrun.workspace.env_text import parse_env
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.survey import Survey, files_below

_MAX_BYTES = 1 << 20
_MAX_VISIBLE_BYTES = 1 << 24
_MAX_FILES_BELOW = 200  # of one hidden folder, which may be a large store of data


def env_entries(data: bytes) -> Iterator[tuple[str, str]]:
    """Names and values. A line that is not quite NAME=value may hold a secret all the same."""
    found = parse_env(data)
    yield from found.entries
    for _, text in found.unread:
        for name, value in re.findall(r"(?m)^[^#=\n]*?\b(\w+)[ \t]*[=:](.*)", text.replace("\0", "")):
            yield name, value.partition(" #")[0].strip(" \t;,'\"`" + CURLY_QUOTES)


def hidden_entries(survey: Survey) -> list[tuple[str, str, str]]:
    """Each as file, name and value."""
    with Tree(survey.repo) as repo:
        tops = (top for top in survey.secrets if "node_modules/" not in top and not is_git(top.rpartition("/")[2]))
        return _entries(repo, [path for top in tops for path, _ in islice(files_below(repo, top), _MAX_FILES_BELOW)])


def top_entries(folder: str) -> list[tuple[str, str, str]]:
    """The same for a repository's top alone, before there is a policy or a survey."""
    with Tree(folder) as repo:
        return _entries(repo, [name for name in repo.names("") if "env" in name.lower() and is_secret_name(name)])


def _entries(repo: Tree, paths: Iterable[str]) -> list[tuple[str, str, str]]:
    entries = []
    for path in paths:
        if "env" in path.rpartition("/")[2].lower():
            with suppress(OSError):
                entries += [(path, *entry) for entry in env_entries(_read_through_link(repo, path))]
    return entries


def _read_through_link(repo: Tree, path: str) -> bytes:
    folder, name = os.path.split(os.path.realpath(f"{repo.root}/{path}"))
    with Tree(folder) as tree:
        return tree.read(name, _MAX_BYTES) or b""


def is_visible(survey: Survey, value: bytes) -> bool:
    """Whether a file that the command was shown holds it. This may read the whole repository."""
    with Tree(survey.repo) as repo:
        for folder in survey.folders:
            with suppress(OSError):
                for name in repo.names(folder):
                    path = join(folder, name)
                    if not is_secret_name(name) and not survey.is_hidden(path) and _holds(repo, path, value):
                        return True
    return False


def is_tracked(survey: Survey, checkouts: Iterable[Checkout], value: bytes) -> bool:
    """Whether a visible file that git tracks holds it, so that it is no secret to whoever has the project."""
    with Tree(survey.repo) as repo:
        paths = (join(checkout.path, path) for checkout in checkouts for path in sorted(checkout.tracked))
        return any(not survey.is_hidden(path) and _holds(repo, path, value) for path in paths)


def _holds(repo: Tree, path: str, value: bytes) -> bool:
    with suppress(OSError):
        return value in (repo.read(path, _MAX_VISIBLE_BYTES) or b"")
    return False
