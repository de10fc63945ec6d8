"""What follows the command, for a new run and a kept one alike: the verdict, and what is kept."""

import hashlib
import os
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sandboxrun.fs import durable
from sandboxrun.fs.trash import throw_away
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, tree_order
from sandboxrun.judge.deletes import deletion_limit, is_deletion, judge_deletes
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import Verdict, judge
from sandboxrun.pipeline.appraisal.secrets import read_changes
from sandboxrun.pipeline.request import Caller, counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.patterns import ancestors
from sandboxrun.store.report import ChangedPath, Report
from sandboxrun.workspace.keep import keep_only, remember_base

CHECKED = ("write rules", "hidden paths", "links, special files and names", "files that the host or CI runs")


def verdict_on(scene: Scene, change_set: ChangeSet, fetched: frozenset[str] = frozenset()) -> Verdict:
    """By paths alone."""
    if not (change_set.changes or change_set.touches):
        return Verdict((), (), (), change_set.findings)
    with Tree(scene.survey.repo) as repo:
        facts = scene.facts(repo, change_set.changes, change_set.touches)
        return judge(scene.rules, replace(facts, fetched=fetched), change_set)


def appraise(
    scene: Scene, change_set: ChangeSet, fetched: frozenset[str] = frozenset(), *, thorough: bool = True
) -> Verdict:
    """By paths and content. Without `thorough`, or after a refusal, checks that run a command are passed over."""
    if len(change_set.changes) > durable.FEW:
        durable.start_writing_out(scene.run.files)
    verdict = verdict_on(scene, change_set, fetched)
    if not verdict.changes:
        return verdict
    changes, findings = read_changes(scene, verdict.changes)
    limit = deletion_limit(scene.rules.policy)
    if sum(map(is_deletion, changes)) > limit.value:
        sizes = {change.after.size for change in changes if change.after}
        with Tree(scene.survey.repo) as repo:
            changes = tuple(remember_base(repo, c) if c.before and c.before.size in sizes else c for c in changes)
        findings += judge_deletes(limit, changes)
    verdict = replace(verdict, changes=changes, findings=(*verdict.findings, *findings), checked=("secrets",))
    if not any(layer.settings.checks for layer in scene.rules.policy.layers):
        return verdict
    from sandboxrun.pipeline.appraisal.checks import run_checks

    is_refused = any(finding.action == "refuse" for finding in verdict.findings)
    done = run_checks(scene, changes, thorough=thorough and not is_refused)
    findings = [*verdict.findings, *done.findings]
    return replace(verdict, findings=tuple(findings), checked=("secrets", *done.checked), not_checked=done.not_checked)


def with_verdict(report: Report, verdict: Verdict, others: Iterable[Finding] = ()) -> Report:
    left = {change.path for change in (*verdict.discarded, *verdict.litter)}
    return replace(
        report,
        changes=tuple(ChangedPath(change.path, change.op, change.kind) for change in verdict.changes),
        digest=_digest(verdict.changes),
        touched=verdict.undone,
        discarded=tuple(sorted(path for path in left if left.isdisjoint(ancestors(path)))),
        findings=(*verdict.findings, *others),
        checked=(*CHECKED, *verdict.checked),
        not_checked=(*report.not_checked, *verdict.not_checked),
    )


def _digest(changes: Iterable[Change]) -> str:
    lines = (
        f"{c.path}\0{c.after.kind} {c.after.mode:o} {c.after.content}" if c.after else f"{c.path}\0" for c in changes
    )
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()


def lands_commits(scene: Scene) -> bool:
    return scene.rules.policy.choice("git", strict="scratch", default="scratch") == "commits"


def with_commits(scene: Scene, report: Report, *, judged: bool) -> Report:
    if not os.path.isdir(scene.run.commits):
        return report
    from sandboxrun.pipeline.appraisal import commits

    findings = (*report.findings, *(commits.findings(scene) if judged else ()))
    return replace(report, commits=report.commits or commits.named(scene.run), findings=findings)


def has(report: Report, action: str) -> bool:
    return any(finding.action == action for finding in report.findings)


def announce(caller: Caller, state: str, policy: Policy, report: Report) -> None:
    """Once the last record is written."""
    if report.repo and report.policy_hash and any(layer.settings.audit.sinks for layer in policy.layers):
        from sandboxrun.pipeline.auditing.sinks import tell_sinks

        tell_sinks(caller, state, report.repo, policy, report.policy_hash)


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
    throw_away(run.scratch, run.repo_folder)
