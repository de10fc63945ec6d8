"""Landing what has passed, under the repository's lock and with an audit record."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.admission.locks import lockdown_findings
from sandboxrun.admission.recovery import recover_under_lock
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.durable import locked
from sandboxrun.git.refs import with_branches
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding, any_with
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.merge import merge_changes
from sandboxrun.merging.result import Merge
from sandboxrun.pipeline.reporting import Decision, Reporter, failure
from sandboxrun.promotion import landed
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.journal import PromotionSite, needs_recovery
from sandboxrun.promotion.transaction import promote
from sandboxrun.repo.state import Location
from sandboxrun.store.runs import Report, Run
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.admission.quotas import charge_creations
lazy from sandboxrun.git.commits import list_commits, open_commits
lazy from sandboxrun.git.follow import FollowPlan, plan_following
lazy from sandboxrun.git.replay import replay

_MAX_MERGES = 3


@contextmanager
def evaluated(
    repository: Repository, run: Run, change_set: ChangeSet, judge: Callable[[Merge], Verdict], *, markers: bool = False
) -> Iterator[tuple[Merge, Verdict]]:
    """Merge and judge the run's changes, and then hold the repository's lock, so that they can land as judged.

    If a file moved meanwhile, both steps are repeated under the lock, where no other run can overtake this one again.
    """
    caller = repository.caller
    verdict = judge(merge := merge_changes(repository, run, change_set, markers=markers))
    if not (verdict.changes or os.path.isdir(run.commits)):
        yield merge, verdict
        return
    with locked(run.repo_folder):
        if needs_recovery(run.repo_folder):
            caller.defer_signals()
            recover_under_lock(caller, Location(repository.path, run.state))
        for _ in range(_MAX_MERGES):
            if not (merge.versions and merge.is_outdated(repository.path)):
                break
            log.debug("a file changed in the repository meanwhile, so the run is merged and judged again")
            verdict = judge(merge := merge_changes(repository, run, change_set, markers=markers))
        yield merge, verdict


def plan_git(reporter: Reporter, repository: Repository, run: Run) -> tuple[Reporter, FollowPlan | None]:
    """Add what `git: follow` would do now to the results, unless the run is refused anyway."""
    if any_with("refuse", reporter.verdict.findings):
        return reporter, None
    own = {*repository.earlier.changes, *(change.path for change in landed.landed(run.folder))}
    plan = plan_following(repository, run, own)
    verdict = replace(reporter.verdict, findings=(*reporter.verdict.findings, *plan.findings))
    return replace(reporter, verdict=verdict, git=plan.updates), plan


def land(
    reporter: Reporter,
    repository: Repository,
    run: Run,
    decision: Decision,
    plan: FollowPlan | None = None,
    *,
    overwrite: bool = False,
) -> Report:
    """Land the verdict's files and the planned references, and charge the quotas. Call this within `evaluated`."""
    caller, changes, reports = reporter.caller, reporter.verdict.changes, list[Report]()
    charge: AbstractContextManager[list[Finding]] = nullcontext([])
    if reporter.verdict.creations:
        charge = charge_creations(repository, run, reporter.verdict, reporter.origin.user or "", bool(reporter.git))
    decision = replace(decision, notes=(*decision.notes, *plan.notes)) if plan else decision
    try:
        caller.defer_signals()
        if stopped := _lockdown_decision(reporter, run):
            return reporter.conclude(stopped)
        with charge as refusals:
            if refusals:
                return reporter.conclude(Decision("refused", refusals))
            if not (changes or reporter.git):
                return reporter.record(decision)
            for deliver in plan.deliveries if plan else ():
                deliver()
            promote(
                PromotionSite(repository.path, run.repo_folder, run.folder, caller.environ),
                changes,
                record=lambda: reports.append(reporter.record(decision)),
                overwrite=overwrite,
                keep_times=reporter.execution.change_set.moved_along,
                progress=partial(caller.on_progress, "applying"),
                git=reporter.git,
            )
    except Conflict as conflict:
        return reporter.conclude(Decision("conflict", list(map(reporter.merge.explained, conflict.findings))))
    except SandboxrunError as error:
        return reporter.conclude(failure(caller, error))
    return reports[-1]


def land_commits(reporter: Reporter, repository: Repository, run: Run) -> Report:
    """Put the run's commits on branches, after `land`. The record comes first, since nothing lands without one."""
    stopped, reporter = _lockdown_decision(reporter, run), replace(reporter, event="commits")
    try:
        if stopped:
            return reporter.conclude(stopped)
        opened = list(open_commits(repository, run))
        followed = {
            (c.checkout, c.id): c for c in with_branches(reporter.commits, landed.load(run.folder).git) if c.branch
        }
        commits = tuple(followed.get((c.checkout, c.id), c) for c in list_commits(run, landed=True))
        report = replace(reporter, commits=commits).record(Decision("promoted"))
        for kept, checkout, git in opened:
            branches = kept.branches(run.id)
            used = {commit.branch for commit in commits if commit.checkout == kept.path}
            replay(git, checkout, kept, {tip: name for tip, name in branches.items() if name in used})
    except SandboxrunError as error:
        return reporter.conclude(failure(reporter.caller, error))
    return report


def _lockdown_decision(reporter: Reporter, run: Run) -> Decision | None:
    """Hold a run that was under way when lockdown began, and deny an `apply`. Return None if lockdown is off."""
    is_run = reporter.event in ("run", "turn")
    findings = lockdown_findings(reporter.caller, run.state, "hold" if is_run else "refuse")
    return Decision("held" if is_run else "denied", findings) if findings else None
