"""Checking beforehand that several landings can be undone one after another, so that none is undone in vain."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.fs.tree import Tree
from sandboxrun.git.refs import GitUpdate, RefUpdate
from sandboxrun.judge.changes import Change, Entry, net_changes
from sandboxrun.judge.findings import Finding
from sandboxrun.promotion import landed
from sandboxrun.promotion.conflicts import Conflict, ConflictFinder, conflict
from sandboxrun.promotion.journal import UNDO, PromotionSite
lazy from sandboxrun.promotion.refs import check_refs


def undo_conflicts(sites: Sequence[PromotionSite]) -> list[Finding]:
    """Find what stands in the way of undoing these landings, which are given the oldest first."""
    findings: dict[str | None, Finding] = {}
    net: tuple[Change, ...] = ()
    refs: dict[tuple[str, str], RefUpdate] = {}
    for site in sites:
        record, latest = landed.load(site.run), {change.path: change.after for change in net}
        if record.expired:
            raise UsageError("the undo data of an earlier landing has expired", "use --last, or revert it with git")
        with Tree(site.run) as run:
            for effect in record.effects:
                if effect.path in latest and not is_replacement_of(run, effect, latest[effect.path]):
                    findings[effect.path] = conflict(effect.path, "changed in the repository between two landings")
        for each in (each for update in record.git for each in update.refs):
            first = refs.get(key := (each.checkout, each.ref))
            if first and first.new != each.old:
                findings[None] = Finding("builtin.conflict", "refuse", f"{each.ref} moved between two landings")
            refs[key] = replace(each, old=first.old) if first else each
        net = net_changes(net, record.effects)
    reverse = [Change(change.path, change.after, change.before) for change in net if change.before or change.after]
    with Tree(sites[-1].repo) as repo, suppress(PermissionError):  # each undo gives itself access, and checks again
        finder = ConflictFinder(sites[-1], repo, reverse, {})
        for change in reverse:
            finder.add(change)
        findings |= {finding.path: finding for finding in finder.findings}
    if refs and not findings:
        checkouts = {checkout: tuple(e for e in refs.values() if e.checkout == checkout) for checkout, _ in refs}
        try:
            check_refs(sites[-1], [GitUpdate(checkout, moves).reversed() for checkout, moves in checkouts.items()])
        except Conflict as error:
            return error.findings
    return list(findings.values())


def is_replacement_of(run: Tree, effect: Change, earlier: Entry | None) -> bool:
    """Tell whether a landing replaced exactly what the one before it had left."""
    before = effect.before
    if not (before and earlier) or (before.kind, before.mode) != (earlier.kind, earlier.mode):
        return not (before or earlier)
    return (run.digest(f"{UNDO}/{effect.path}") if before.kind == "file" else before.content) == earlier.content
