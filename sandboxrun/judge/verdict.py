"""The verdict on a change set: what would land, what is left behind, and every finding."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.judge.facts import Facts
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import Paths, Standing
from sandboxrun.judge.result import Result
from sandboxrun.judge.touches import judge_touches
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import ancestors
from sandboxrun.policy.rules import Rules

_CONTROL = "[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


class Verdict(Struct, frozen=True):
    changes: tuple[Change, ...]  # what lands, if no finding stands in the way
    discarded: tuple[Change, ...]  # kept with the run
    litter: tuple[Change, ...]  # not even kept
    findings: tuple[Finding, ...]
    undone: tuple[str, ...] = ()  # touched, with no change left
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()


def judge(rules: Rules, facts: Facts, change_set: ChangeSet) -> Verdict:
    paths = Paths(rules, facts, _new_virtualenvs(change_set))
    standings, findings = {}, {}
    for change in change_set.changes:
        is_dir = _is_dir_like(change)
        standings[change.path] = standing = paths.standing(change.path, is_dir)
        if finding := paths.forbidden(change.path, is_dir, standing):
            findings[change.path] = finding
    left = _left_behind(change_set.changes, standings, findings)
    landing = [change for change in change_set.changes if change.path not in left]
    parents = {change.path.rpartition("/")[0] for change in landing}
    faults = [
        fault
        for change in landing
        if change.path not in findings
        for fault in _faults(paths, change, standings[change.path], change.path in parents)
    ]
    touches = {touch.path: touch for touch in change_set.touches}
    undone = [
        replace(finding, message=f"touched, then undone: {finding.message}")
        for finding in judge_touches(paths, (touches[path] for path in touches if path not in standings), touches)
    ]
    return Verdict(
        changes=tuple(landing),
        discarded=tuple(c for c in change_set.changes if c.path in left and standings[c.path].discard != "litter"),
        litter=tuple(c for c in change_set.changes if c.path in left and standings[c.path].discard == "litter"),
        findings=(*change_set.findings, *findings.values(), *faults, *Result(paths, landing).faults(), *undone),
        undone=tuple(path for path in touches if path not in standings),
    )


def _is_dir_like(change: Change) -> bool:
    """A link can stand in for a folder, so rules on folders take it too."""
    before, after = change.before, change.after
    return (before is not None and before.kind == "dir") or (after is not None and after.kind in ("dir", "symlink"))


def _new_virtualenvs(change_set: ChangeSet) -> frozenset[str]:
    """Only a new folder can become one: a marker dropped into the user's folder must not turn work into litter."""
    mark, changes, touches = "/" + builtin.VIRTUALENV_MARK, change_set.changes, change_set.touches
    marked = {change.path.removesuffix(mark) for change in changes if change.path.endswith(mark) and change.after}
    once_marked = {touch.path.removesuffix(mark) for touch in touches if touch.path.endswith(mark)}
    if not (marked or once_marked):
        return frozenset()
    gone = {touch.path for touch in touches if touch.is_new}.difference(change.path for change in changes)
    return frozenset(c.path for c in changes if c.path in marked and c.before is None) | (once_marked & gone)


def _left_behind(changes: Sequence[Change], standings: dict[str, Standing], refused: dict[str, Finding]) -> set[str]:
    """The discarded paths, adjusted so that the rest is a tree that can land."""
    left = {path for path, standing in standings.items() if standing.discard and path not in refused}
    if not left:
        return left
    # Caches go with their deleted folder, and everything goes with a folder that becomes a file.
    gone = {
        change.path: change.after is not None
        for change in changes
        if change.before and change.before.kind == "dir" and change.path not in left
        if change.after is None or change.after.kind != "dir"
    }
    for path in list(left) if gone else ():
        replaced = [gone[folder] for folder in ancestors(path) if folder in gone]
        if any(replaced) or (replaced and standings[path].discard == "litter"):
            left.remove(path)
    holds_left: set[str] = set()
    holds_landing: set[str] = set()
    for change in reversed(changes):
        path = change.path
        if change.op == "add" and path in holds_landing:
            left.discard(path)
        elif change.op != "modify" and path in holds_left and path not in refused:
            left.add(path)
        (holds_left if path in left else holds_landing).add(path.rpartition("/")[0])
    return left


def _faults(paths: Paths, change: Change, standing: Standing, has_content: bool) -> Iterator[Finding]:
    path, before, after = change.path, change.before, change.after
    if after and after.kind == "special":
        yield Finding("builtin.special", "refuse", "a device, FIFO or socket", path)
    if after and not before and not path.isprintable() and re.search(_CONTROL, path):
        yield Finding("builtin.name", "refuse", "a name with a control character", path)
    if standing.discard and not after:
        return
    kinds = {before.kind == "dir", after.kind == "dir"} if before and after else {change.kind == "dir"}
    is_parent = not before and True in kinds and _is_parent(paths.rules, path, has_content)
    for is_dir in () if is_parent else kinds:
        if finding := paths.not_allowed(path, is_dir):
            yield finding
            return
    if False in kinds and (finding := paths.held(path, change.kind == "symlink", standing)):
        yield finding


def _is_parent(rules: Rules, folder: str, has_content: bool) -> bool:
    """A new folder on the way to an allowed path. Under a wildcard that could be any, so an empty one is not."""
    is_named = any(literal.startswith(folder + "/") for literal in rules.allow[0].literals)
    return (has_content or is_named) and rules.may_be_parent(folder)
