"""Finding the folders that a run has moved, and making the user's ignored files in them move too.

Moves are recognised from the changes alone, so that this works in every workspace and after a crash.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.paths import ancestors, is_within, name_of, parent_of
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, ChangeSet, Entry, tree_order
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import PathJudge
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.files import kind_of
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import create_entry, entry_at, set_aside

_MAX_CANDIDATES = 4  # of deleted files with the same name and size


def with_moves(repository: Repository, run: RunFolder, change_set: ChangeSet, removed: Collection[str]) -> ChangeSet:
    """Add the moves to a change set. `removed` are the host's folders that the workspace no longer has."""
    candidates = _candidates(change_set.changes, removed)
    if not candidates:
        return change_set
    changes = {change.path: change for change in change_set.changes}
    deleted = [change for change in change_set.changes if not change.after]
    moves: dict[str, str] = {}
    moved_along: set[str] = set()
    findings = list(change_set.findings)
    with Tree(repository.path) as repo, Tree(run.files) as files:
        kinds = {change.path: change.kind == "dir" for change in deleted} | dict.fromkeys(removed, True)
        paths = PathJudge(repository.rules, repository.facts(repo, kinds))
        ignored = {path for path, is_dir in kinds.items() if paths.status(path, is_dir).discard}
        for old, new in candidates:
            if old in ignored or _overlaps(new, moves) or _overlaps(old, moves.values()):
                continue
            targets = {path: new + path[len(old) :] for path in sorted(kinds) if path.startswith(old + "/")}
            sources = [path for path in targets if path not in ignored and not kinds[path]]
            if 2 * sum(targets[path] in changes for path in sources) < len(sources):
                continue
            moves[new] = old
            staying = [path for path in sorted(repository.survey.hidden) if is_within(path, old)]
            for path in repository.survey.masked.intersection(targets):
                if kind_of(targets[path]) != "settings":  # it would get no placeholders in its new place
                    staying.append(path)
                    for each in (targets.pop(path), path, *ancestors(path)):
                        if each in changes and (changes[each].op == "delete" or is_within(each, new)):
                            del changes[each]
            for path, target in targets.items():
                # An ignored folder that the run deleted instead of moving it has no counterpart.
                is_wanted = path in ignored and (target in changes or parent_of(path) in moved_along)
                with log.best_effort(f"move {path} with its folder", PermissionError):
                    if is_wanted and _restore(repo, files, run, changes, path, target):
                        moved_along |= {path, target}
            findings += [Finding("builtin.moved", "warn", f"hidden, so it did not move to {new}", p) for p in staying]
    kept = (change for change in changes.values() if _has_parent(change, changes))
    return ChangeSet(tuple(sorted(kept, key=tree_order)), (), tuple(findings), (), moves, frozenset(moved_along))


def _candidates(changes: Sequence[Change], removed: Collection[str]) -> list[tuple[str, str]]:
    """Pair the removed folders with the added ones that hold files of the same name and size, the likeliest first."""
    added = {change.path for change in changes if change.op == "add" and change.kind == "dir"}
    folders_with = defaultdict[tuple[str, int], list[str]](list)
    for change in changes:
        if change.before and not change.after and change.kind != "dir" and parent_of(change.path) in removed:
            folders_with[name_of(change.path), change.before.size].append(parent_of(change.path))
    votes = Counter[tuple[str, str]]()
    for change in changes:
        if change.after and change.kind != "dir" and parent_of(change.path) in added:
            for old in folders_with[name_of(change.path), change.after.size][:_MAX_CANDIDATES]:
                new = parent_of(change.path)
                while name_of(old) == name_of(new) and parent_of(old) in removed and parent_of(new) in added:
                    old, new = parent_of(old), parent_of(new)  # noqa: PLW2901
                votes[old, new] += 1
    return [pair for pair, _ in votes.most_common()]


def _overlaps(path: str, others: Iterable[str]) -> bool:
    return any(is_within(path, other) or is_within(other, path) for other in others)


def _restore(repo: Tree, files: Tree, run: RunFolder, changes: dict[str, Change], old: str, new: str) -> bool:
    """Make the workspace have the host's `old` at `new`, and update the changes. Tell whether that was possible."""
    before, written = entry_at(repo, old), changes[new].after if new in changes else None
    if not before or before.kind == "special" or not files.is_folder(parent_of(new)):
        return False
    if not (written and _is_same(repo, old, before, files, new, written)):
        if written and not written.content.endswith(f"/shared/{old}"):  # the link of a copy to a shared package
            set_aside(run, new)
        parent, name = files.at(new)
        remove(name, parent)
        create_entry(repo, old, before, parent, name)
        files.forget()
    changes[new] = Change(new, None, replace(before, inode=0, ctime_ns=0))
    if old in changes:
        changes[old] = Change(old, before, None)
    return True


def _is_same(repo: Tree, old: str, before: Entry, files: Tree, new: str, written: Entry) -> bool:
    if (before.kind, before.size, before.content) != (written.kind, written.size, written.content):
        return False
    return before.kind != "file" or repo.digest(old) == files.digest(new)


def _has_parent(change: Change, changes: Mapping[str, Change]) -> bool:
    """Tell whether a new path still lies in a folder. A file of the host's may have taken that folder's place."""
    above = (changes[folder] for folder in ancestors(change.path) if folder in changes)
    return not change.after or all(each.kind == "dir" for each in above)
