"""Finding the changes with which git inside would take back work that the user has not committed."""

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from sandboxrun.fs.paths import join, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.git import Checkout

_TAKE_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
_MAX_NAMED = 200
_MAX_BYTES = 1 << 26


class GitUsage(Struct, frozen=True):
    """What the command did with git."""

    resets: bool = False  # tracked files
    cleans: bool = False  # untracked ones


def git_calls(commands: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """The subcommand and arguments of each."""
    calls = []
    for argv in commands:
        if argv and argv[0].rpartition("/")[2] == "git":
            at = 1
            while at < len(argv) and argv[at].startswith("-"):
                at += 2 if argv[at] in _TAKE_A_VALUE else 1
            calls.append(argv[at:] or [""])
    return calls


def usage_of(calls: Sequence[Sequence[str]], *, has_stashed: bool) -> GitUsage:
    """`has_stashed` is for a stash that was not popped. The calls that git stash itself makes do not count."""
    own = [call for call in calls if "--no-recurse-submodules" not in call and ":/" not in call[3:]]
    return GitUsage(has_stashed or any(map(_resets, own)), has_stashed or any(call[0] == "clean" for call in own))


def _resets(call: Sequence[str]) -> bool:
    name, words = call[0], set(call[1:])
    if name in ("checkout", "switch", "reset") and words & {"-f", "--force", "--discard-changes", "--hard"}:
        return True
    return (name == "checkout" and not words & {"-b", "-B"}) or (name == "restore" and "--staged" not in words)


def undoes(known: bytes | None, mine: bytes | None, result: bytes | None, usage: GitUsage) -> bool:
    """Whether the result goes back from the user's file to a version that git knows. None is no file."""
    if result is None or known is None:
        return usage.resets and result is None and known is None
    if result == known:
        return mine != known or usage.resets
    # Reset, and then edited: nothing that the user added is left, and all that they removed is back.
    before, user, after = (set((text or b"").splitlines()) for text in (known, mine, result))
    return usage.resets and before != user and after.isdisjoint(user - before) and before - user <= after


def uncommitted_holds(
    repo: str, checkout: Checkout, files: Tree, changes: Sequence[Change], usage: GitUsage
) -> Iterator[Finding]:
    """Hold each change of the checkout that would undo the user's work. `files` has what the command wrote."""
    by_path = {
        relative_to(change.path, checkout.path): change
        for change in changes
        if change.kind != "dir" and not change.stale and change.path.startswith(join(checkout.path, ""))
    }
    found = checkout.dirty(list(by_path) if len(by_path) <= _MAX_NAMED else ()) if by_path else {}
    dirty = {by_path[path]: ids for path, ids in found.items() if path in by_path}
    contents = iter(checkout.contents([id_ for ids in dirty.values() for id_ in ids]))
    with Tree(repo) as tree:
        for change, ids in dirty.items():
            versions = [next(contents) for _ in ids]
            if _is_undone(tree, files, change, versions, usage) if ids else usage.cleans and change.after is None:
                yield Finding("builtin.uncommitted", "hold", "would undo your uncommitted work", change.path)


def _is_undone(repo: Tree, files: Tree, change: Change, versions: list[bytes | None], usage: GitUsage) -> bool:
    try:
        mine, result = _content(repo, change.path, change.before), _content(files, change.path, change.after)
    except OSError:  # what cannot be compared counts as undone by any command that resets
        return usage.resets
    return any(undoes(version, mine, result, usage) for version in versions)


def _content(tree: Tree, path: str, entry: Entry | None) -> bytes | None:
    if entry is None or entry.kind == "dir":
        return None
    if entry.kind == "symlink":
        return os.fsencode(entry.content)
    if (content := tree.read(path, _MAX_BYTES)) is None:
        raise OSError(f"{path} cannot be compared")
    return content
