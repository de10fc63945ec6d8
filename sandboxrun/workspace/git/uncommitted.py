"""Which of a run's changes would take back work that the user has not committed."""

import os
from collections.abc import Iterator, Mapping

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.undoing import Usage, undoes
from sandboxrun.workspace.git.host import Checkout, fields

_MAX_NAMED = 200
_MAX_BYTES = 1 << 26


def undone(checkout: Checkout, repo: Tree, files: Tree, changes: Mapping[str, Change], usage: Usage) -> Iterator[str]:
    """`changes` are by their path in the checkout."""
    named = list(changes) if len(changes) <= _MAX_NAMED else []
    options = ("--porcelain=v2", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=all")
    status = checkout.git("status", *options, "--", *named, stdin=b"", codes=(0,), GIT_LITERAL_PATHSPECS="1")
    dirty: dict[str, list[str]] = {}  # with the ids of the versions that git has
    for entry in fields(status):
        words = entry.split(" ", {"1": 8, "u": 10}.get(entry[0], 1))
        if (change := changes.get(words[-1])) is None:
            continue
        if entry[0] != "?":
            dirty[words[-1]] = words[-3:-1]
        elif usage.cleans and change.after is None:
            yield change.path
    contents = iter(checkout.contents([id_ for ids in dirty.values() for id_ in ids]))
    for path, ids in dirty.items():
        change, versions = changes[path], [next(contents) for _ in ids]
        try:
            mine, result = _content(repo, change.path, change.before), _content(files, change.path, change.after)
        except OSError:
            mine = result = b""  # what cannot be compared is undone by any command that resets
            versions = [b""]
        if any(undoes(version, mine, result, usage) for version in versions):
            yield change.path


def _content(tree: Tree, path: str, entry: Entry | None) -> bytes | None:
    if entry is None or entry.kind == "dir":
        return None
    if entry.kind == "symlink":
        return os.fsencode(entry.content)
    if (content := tree.read(path, _MAX_BYTES)) is None:
        raise OSError(f"{path} cannot be compared")
    return content
