"""Parts of a change set that can land by themselves."""

from collections.abc import Collection, Sequence

from sandboxrun.judge.changes import Change
from sandboxrun.policy.patterns import ancestors


def _is_under(path: str, tops: Collection[str]) -> bool:
    return path in tops or "" in tops or any(folder in tops for folder in ancestors(path))


def _makes_folder(change: Change) -> bool:
    return change.kind == "dir" and change.after is not None and not (change.before and change.before.kind == "dir")


def only(changes: Sequence[Change], tops: Collection[str]) -> tuple[Change, ...]:
    """Those at or below the paths, and the new folders that lead there."""
    parents = {folder for top in tops for folder in ancestors(top)}
    return tuple(c for c in changes if _is_under(c.path, tops) or (c.path in parents and _makes_folder(c)))


def without(changes: Sequence[Change], refused: Collection[str]) -> tuple[Change, ...]:
    """Also drops what cannot land without them, and new folders that they leave empty."""
    # A folder that is refused only its deletion or its new mode still lets permitted changes inside it land.
    shallow = {c.path for c in changes if c.before and c.before.kind == c.kind == "dir"}
    deep = set(refused) - shallow
    above = {folder for path in refused for folder in ancestors(path)}
    rest: list[Change] = []
    filled: set[str] = set()
    for change in reversed(changes):
        removes_folder = change.after is None or change.kind != "dir"
        is_hollow = change.path in above and (removes_folder or (_makes_folder(change) and change.path not in filled))
        if not (is_hollow or change.path in refused or _is_under(change.path, deep)):
            rest.append(change)
            filled.add(change.path.rpartition("/")[0])
    return tuple(reversed(rest))
