"""What git inside did to the files: decoding what it checked out, and holding a run that undid the user's work."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.paths import join, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.git.filters import checked_out, converted_paths, decode_files
from sandboxrun.judge.changes import Change, ChangeSet, Entry, tree_order
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.git import Checkout, GitError
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import EarlierLandings, Repository

_MAX_BYTES = 1 << 26


class _GitUsage(Struct, frozen=True):
    """Which kinds of uncommitted work the command's git calls could have discarded."""

    resets: bool = False  # changes to tracked files
    cleans: bool = False  # untracked files


def review_files(
    repository: Repository,
    checkout: Checkout,
    run: RunFolder,
    change_set: ChangeSet,
    calls: Sequence[Sequence[str]] | None,
) -> ChangeSet:
    """Return the changes decoded and with their holds. `calls` are git's arguments, or None to assume the worst."""
    from_top = [c for c in change_set.changes if c.kind != "dir" and c.path.startswith(join(checkout.path, ""))]
    own = {relative_to(change.path, checkout.path): change for change in from_top}
    findings = decode_files(checkout, run, own)
    usage = _GitUsage(resets=True, cleans=True) if calls is None else _usage_of(calls)
    with Tree(repository.path) as repo, Tree(run.files) as files:
        current = {path: change for path, change in own.items() if not change.stale}
        findings += _uncommitted_holds(checkout, repository.earlier, repo, files, current, usage)
    changes = sorted([*set(change_set.changes).difference(from_top), *own.values()], key=tree_order)
    return replace(change_set, changes=tuple(changes), findings=(*change_set.findings, *findings))


def _uncommitted_holds(
    checkout: Checkout,
    earlier: EarlierLandings,
    repo: Tree,
    files: Tree,
    changes: Mapping[str, Change],
    usage: _GitUsage,
) -> Iterator[Finding]:
    """Hold each change that would undo the user's work. `files` has what the command wrote."""
    found = checkout.dirty(list(changes)) if changes else {}
    dirty = {path: ids for path, ids in found.items() if path in changes}
    contents = iter(checkout.contents([id_ for ids in dirty.values() for id_ in ids]))
    converted = converted_paths(checkout, dirty)
    for path, ids in dirty.items():
        versions = [next(contents) for _ in ids]
        for id_ in {id_ for id_, blob in zip(ids, versions, strict=True) if blob and path in converted}:
            with log.best_effort(f"convert {path}", GitError):
                versions.append(checked_out(checkout, id_, path))
        change = changes[path]
        if _is_undone(repo, files, change, versions, usage) and _is_users(earlier, repo, change, versions):
            yield Finding("builtin.uncommitted", "hold", "would undo your uncommitted work", change.path)


def _is_users(earlier: EarlierLandings, repo: Tree, change: Change, versions: list[bytes | None]) -> bool:
    """Tell whether a file's uncommitted work may be the user's, and not only what this run has landed in it."""
    path = change.path
    if not (landed := earlier.changes.get(path)) or path in earlier.shared:
        return True
    with log.best_effort(f"read what {path} was before the run"):
        now = change.before and (repo.digest(path) if change.before.kind == "file" else change.before.content)
        if now != (landed.after and landed.after.content):
            return True
        if not landed.before:
            return False
        with Tree(earlier.originals[path]) as originals:
            return _content(originals, path, landed.before) not in versions or len(set(versions)) > 1
    return True


def _is_undone(repo: Tree, files: Tree, change: Change, versions: list[bytes | None], usage: _GitUsage) -> bool:
    if not versions:  # the file is untracked
        return usage.cleans and change.after is None
    try:
        mine = _content(repo, change.path, change.before)
        result = _content(files, change.path, change.after)
    except OSError:  # what cannot be compared counts as undone by any command that resets
        return usage.resets
    return any(_undoes(version, mine, result, usage) for version in versions)


def _undoes(known: bytes | None, mine: bytes | None, result: bytes | None, usage: _GitUsage) -> bool:
    """Tell whether the result goes back from the user's file to a version that git knows. None means no file."""
    if result is None or known is None:
        return (usage.resets or usage.cleans) and result is None and known is None
    if result == known:
        return mine != known or usage.resets
    # The file was reset and then edited if nothing that the user added is left, and all that they removed is back.
    before, user, after = (set((text or b"").splitlines()) for text in (known, mine, result))
    return usage.resets and before != user and after.isdisjoint(user - before) and before - user <= after


def _content(tree: Tree, path: str, entry: Entry | None) -> bytes | None:
    if entry is None or entry.kind == "dir":
        return None
    if entry.kind == "symlink":
        return os.fsencode(entry.content)
    if (content := tree.read(path, _MAX_BYTES)) is None:
        raise OSError(f"{path} cannot be compared")
    return content


def _usage_of(calls: Sequence[Sequence[str]]) -> _GitUsage:
    """Find out what the calls could have discarded. Those that `git stash` itself makes do not count."""
    own = [call for call in calls if "--no-recurse-submodules" not in call and ":/" not in call[3:]]
    names = {call[0] for call in own}
    # An untracked file that was committed goes away with that commit.
    leaves_commit = any(map(_moves_away, dropwhile(lambda call: call[0] not in ("add", "commit"), own)))
    return _GitUsage(resets=any(map(_resets, own)), cleans="clean" in names or leaves_commit)


def _moves_away(call: Sequence[str]) -> bool:
    is_new_branch = len(call) == 3 and call[1] in ("-b", "-c")
    return call[0] in ("reset", "switch", "checkout", "rebase", "revert") and not is_new_branch


def _resets(call: Sequence[str]) -> bool:
    name, words = call[0], set(call[1:])
    if name in ("checkout", "switch", "reset") and words & {"-f", "--force", "--discard-changes", "--hard"}:
        return True
    return (name == "checkout" and not words & {"-b", "-B"}) or (name == "restore" and "--staged" not in words)
