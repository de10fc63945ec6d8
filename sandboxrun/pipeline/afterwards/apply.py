"""Landing a kept run, or part of it, and taking a landed one back."""

import os
from collections.abc import Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import HostError, UsageError
from sandboxrun.fs.lock import locked
from sandboxrun.judge import selection
from sandboxrun.judge.admission import judge_user
from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import Verdict
from sandboxrun.pipeline.afterwards.kept import Kept, as_at_the_start, open_kept, revisit, waiting_changes
from sandboxrun.pipeline.appraisal import settle
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.auditing.trail import record
from sandboxrun.pipeline.landing import land, land_commits
from sandboxrun.pipeline.recovery import recover_first
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import Source, fingerprint, is_literal, named_path, parse_policy, read_sources
from sandboxrun.policy.patterns import ancestors, is_within
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.undo import undo as reverse
from sandboxrun.store.report import Report, with_outcome


class Choice(Struct, frozen=True, kw_only=True):
    policy: str | None = None  # instead of the one stored with the run
    only: Sequence[str] = ()
    only_allowed: bool = False
    overwrite: bool = False
    commits: bool = False


def apply(caller: Caller, reference: str, choice: Choice) -> Report:
    """Judges again. Asking is the approval that a held run waits for; nothing lands a refused path."""
    with open_kept(caller, reference) as kept:
        caller = as_at_the_start(caller, kept.start)
        sources = _chosen_sources(caller, kept, choice.policy) if choice.policy else kept.start.sources
        report = replace(_afresh(kept.report), policy=named_path(sources), policy_hash=fingerprint(sources))
        frozen, denials = _preconditions(caller, kept, parse_policy(sources), is_other=bool(choice.policy))
        with revisit(caller, kept, (*sources, *frozen)) as scene:
            if denials:
                report = redacted(scene, with_outcome(replace(report, findings=denials), "denied"))
                record(caller, kept.run.state, "apply", report)
            else:
                report = _apply(scene, kept, report, choice)
    settle.announce(caller, kept.run.state, scene.rules.policy, report)
    return report


def _chosen_sources(caller: Caller, kept: Kept, name: str) -> tuple[Source, ...]:
    """What the run's circumstances hid or froze stays so under any policy."""
    return (*read_sources(name, caller.cwd, caller.environ), *filter(is_literal, kept.start.sources))


def _preconditions(
    caller: Caller, kept: Kept, policy: Policy, *, is_other: bool
) -> tuple[tuple[Source, ...], tuple[Finding, ...]]:
    """The layer that freezes what is required, and every reason to deny. An approval may have been withdrawn."""
    denials = tuple(judge_user(policy, kept.report.user or "", caller.environ)) if is_other else ()
    if denials or not any(layer.settings.requires for layer in policy.layers):
        return (), denials
    from sandboxrun.pipeline.appraisal.checks import check_requirements

    required = check_requirements(policy, kept.start.repo, replace(caller, repo=kept.start.repo))
    return (required.layer,), required.findings


def _afresh(report: Report) -> Report:
    """Without what belonged to the run's own ending. What could not be seen then is still not checked."""
    gaps = tuple(gap for gap in report.not_checked if not gap.startswith("check '"))
    return replace(report, uid=os.getuid(), step="finish", notes=(), not_checked=gaps, error=None)


def _apply(scene: Scene, kept: Kept, report: Report, choice: Choice) -> Report:
    verdict = _verdict(scene, sparing_hidden(scene, waiting_changes(kept)), choice)
    with_commits = choice.commits or (settle.lands_commits(scene) and not (choice.only or choice.only_allowed))
    report = redacted(scene, settle.with_commits(scene, settle.with_verdict(report, verdict), judged=with_commits))
    report = replace(report, findings=tuple(dict.fromkeys(report.findings)))
    approved = replace(report, findings=tuple(finding for finding in report.findings if finding.action != "hold"))
    if settle.has(report, "refuse"):
        report = with_outcome(report, "refused")
    elif not verdict.changes:
        report = with_outcome(approved, "unchanged")
    else:
        report = land(scene, approved, verdict.changes, "apply", overwrite=choice.overwrite)
    if report.outcome != "promoted":
        record(scene.caller, kept.run.state, "apply", report)
    if with_commits and report.commits:
        report = land_commits(scene, report, "apply")
        kept.run.save_report(replace(kept.report, commits=report.commits))
    return report


def _verdict(scene: Scene, change_set: ChangeSet, choice: Choice) -> Verdict:
    fetched: frozenset[str] = frozenset()
    if choice.only:
        tops = {_named(scene, change_set.changes, path) for path in choice.only}
        discarded = settle.verdict_on(scene, change_set).discarded
        fetched = frozenset(change.path for change in discarded if change.path in tops)
        unscanned = (f for f in _unscanned(change_set) if any(is_within(str(f.path), top) for top in tops))
        change_set = _reduced(change_set, selection.only(change_set.changes, tops))
        change_set = replace(change_set, findings=(*change_set.findings, *unscanned))
    elif choice.only_allowed:
        beyond = {str(finding.path) for finding in _unscanned(change_set)}
        change_set = _reduced(change_set, selection.without(change_set.changes, beyond))
    while True:
        verdict = settle.appraise(scene, change_set, fetched)
        _check_digests(scene, change_set.changes, verdict.changes)
        refused = {f.path for f in verdict.findings if f.action == "refuse" and f.path is not None}
        rest = selection.without(change_set.changes, refused) if choice.only_allowed and refused else change_set.changes
        if len(rest) == len(change_set.changes):
            return verdict
        change_set = _reduced(change_set, rest)


def _unscanned(change_set: ChangeSet) -> list[Finding]:
    """Where the scan gave up. What lies there is no change, so the folders above it are incomplete."""
    return [finding for finding in change_set.findings if finding.rule == "builtin.limit" and finding.path]


def _reduced(change_set: ChangeSet, changes: tuple[Change, ...]) -> ChangeSet:
    """A part is judged for what it holds, not for what else the run did."""
    paths = {change.path for change in changes}
    return ChangeSet(changes, (), tuple(finding for finding in change_set.findings if finding.path in paths))


def _named(scene: Scene, changes: Sequence[Change], path: str) -> str:
    """From the current folder, or from the top as the summary prints it."""
    repo = scene.survey.repo
    for base in (os.path.realpath(scene.caller.cwd), repo):
        whole = os.path.normpath(os.path.join(base, path))
        top = whole[len(repo) + 1 :]
        if is_within(whole, repo) and any(is_within(change.path, top) for change in changes):
            return top
    raise UsageError(f"run {scene.run.id} has nothing waiting at {path}", f"see `sandboxrun show {scene.run.id}`")


def sparing_hidden(scene: Scene, change_set: ChangeSet) -> ChangeSet:
    """Hidden files may have appeared since the run. Not even --overwrite removes them."""
    holders = {folder for path in scene.survey.private for folder in ancestors(path)}
    changes = tuple(change for change in change_set.changes if change.after or change.path not in holders)
    findings = (
        Finding("builtin.hidden", "refuse", "replaces a folder that holds hidden files", change.path)
        for change in changes
        if change.path in holders and change.kind != "dir"
    )
    return replace(change_set, changes=changes, findings=tuple(dict.fromkeys((*change_set.findings, *findings))))


def _check_digests(scene: Scene, stored: Sequence[Change], fresh: Sequence[Change]) -> None:
    """What a person reviewed is what lands."""
    digests = {change.path: change.after.content for change in stored if change.after}
    for change in fresh:
        if change.after and digests[change.path] not in ("", change.after.content):
            raise HostError(f"{change.path} was altered in {scene.run.files} after the run", "run the command again")


def undo(caller: Caller, reference: str) -> Report:
    """The report lists the changes that were taken back. The run is then kept, as if it had been held."""
    with open_kept(caller, reference) as kept, locked(kept.run.repo_folder):
        caller = as_at_the_start(caller, kept.start)
        recover_first(caller, kept.start.repo, kept.run.repo_folder)
        report = _undone_report(kept)
        try:
            progress = partial(caller.progress, "undoing")
            reverse(kept.site, record=lambda: record(caller, kept.run.state, "undo", report), progress=progress)
        except Conflict as conflict:
            report = with_outcome(replace(report, findings=tuple(conflict.findings)), "conflict")
            record(caller, kept.run.state, "undo", report)
    settle.announce(caller, kept.run.state, parse_policy(kept.start.sources), report)
    return report


def _undone_report(kept: Kept) -> Report:
    report = replace(_afresh(kept.report), findings=(), commands=(), network=(), discarded=(), creations=())
    return with_outcome(replace(report, changes=kept.landed_paths, checked=(), not_checked=()), "undone")
