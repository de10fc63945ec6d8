"""What follows the command, for a new run and a kept one alike: the verdict, then landing or keeping."""

import os
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, ChangeSet, tree_order
from sandboxrun.judge.deletes import deletion_limit, is_deletion, judge_deletes
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import Verdict, judge
from sandboxrun.pipeline.recovery import recover_first
from sandboxrun.pipeline.request import counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.pipeline.trail import record
from sandboxrun.policy.patterns import ancestors
from sandboxrun.store.report import EXIT_CODES, ChangedPath, Outcome, Report
from sandboxrun.workspace.keep import keep_only, remember_base, with_digests

CHECKED = ("write rules", "hidden paths", "links, special files and names", "files that the host or CI runs")


def verdict_on(scene: Scene, change_set: ChangeSet, fetched: frozenset[str] = frozenset()) -> Verdict:
    """By paths alone."""
    if not (change_set.changes or change_set.touches):
        return Verdict((), (), (), change_set.findings)
    with Tree(scene.survey.repo) as repo:
        facts = scene.facts(repo, change_set.changes, change_set.touches)
        return judge(scene.rules, replace(facts, fetched=fetched), change_set)


def appraise(scene: Scene, change_set: ChangeSet, fetched: frozenset[str] = frozenset()) -> Verdict:
    """By paths and content."""
    verdict = verdict_on(scene, change_set, fetched)
    if not verdict.changes:
        return verdict
    limit = deletion_limit(scene.rules.policy)
    with Tree(scene.survey.repo) as repo, Tree(scene.run.files) as files:
        changes = with_digests(files, counted(scene.caller, "reading", verdict.changes))
        if sum(map(is_deletion, changes)) > limit.value:
            sizes = {change.after.size for change in changes if change.after}
            changes = tuple(remember_base(repo, c) if c.before and c.before.size in sizes else c for c in changes)
    return replace(verdict, changes=changes, findings=(*verdict.findings, *judge_deletes(limit, changes)))


def with_verdict(report: Report, verdict: Verdict, others: Iterable[Finding] = ()) -> Report:
    left = {change.path for change in (*verdict.discarded, *verdict.litter)}
    return replace(
        report,
        changes=tuple(ChangedPath(change.path, change.op, change.kind) for change in verdict.changes),
        discarded=tuple(sorted(path for path in left if left.isdisjoint(ancestors(path)))),
        findings=(*verdict.findings, *others),
        checked=CHECKED,
    )


def with_outcome(report: Report, outcome: Outcome) -> Report:
    return replace(report, outcome=outcome, exit_code=EXIT_CODES.get(outcome, report.command.exit_code or 1))


def has(report: Report, action: str) -> bool:
    return any(finding.action == action for finding in report.findings)


def land(scene: Scene, report: Report, changes: Sequence[Change], event: str, *, overwrite: bool = False) -> Report:
    """Promote, unless there is a conflict. Only a promotion writes its own audit record."""
    from sandboxrun.promotion.apply import promote
    from sandboxrun.promotion.conflicts import Conflict
    from sandboxrun.promotion.site import Site

    run, promoted = scene.run, with_outcome(report, "promoted")
    with locked(run.repo_folder):
        recover_first(scene.caller, scene.survey.repo, run.repo_folder)
        try:
            promote(
                Site(scene.survey.repo, run.repo_folder, run.folder),
                changes,
                record=lambda: record(run.state, event, promoted),
                overwrite=overwrite,
                progress=partial(scene.caller.progress, "applying"),
            )
        except Conflict as conflict:
            return with_outcome(replace(report, findings=(*report.findings, *conflict.findings)), "conflict")
    return promoted


def save_changes(scene: Scene, change_set: ChangeSet, verdict: Verdict, *, for_later: bool) -> None:
    changes = sorted((*verdict.changes, *verdict.discarded), key=tree_order) if verdict.discarded else verdict.changes
    if for_later:
        with Tree(scene.survey.repo) as repo:
            changes = [remember_base(repo, change) for change in counted(scene.caller, "keeping", changes)]
    changed = {change.path for change in change_set.changes}
    touches = tuple(touch for touch in change_set.touches if touch.path not in changed)
    scene.run.save_changes(ChangeSet(tuple(changes), touches, change_set.findings))


def tidy(scene: Scene, kept: Sequence[Change]) -> None:
    run = scene.run
    if any(change.after for change in kept):
        with Tree(run.files) as files:
            keep_only(files, kept, run.scratch)
    elif os.path.isdir(run.files):
        os.rename(run.files, f"{run.scratch}/files")
        os.mkdir(run.files, 0o700)
    remove(run.scratch)
