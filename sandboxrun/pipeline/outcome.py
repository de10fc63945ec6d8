"""What follows the command: evaluating its changes, deciding the outcome, and landing or keeping the work."""

import os
import shlex

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.admission.admit import Admission
from sandboxrun.admission.locks import lock_task
from sandboxrun.agents.profile import unchanged_notes
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.errors import Interrupted
from sandboxrun.evaluation.evaluate import evaluate, merged_proposal
from sandboxrun.fs import durable
from sandboxrun.judge.changes import NewCommit
from sandboxrun.judge.findings import any_with
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.result import Merge
from sandboxrun.pipeline.landing import evaluated, land, land_commits, plan_git
from sandboxrun.pipeline.reporting import Decision, Reporter, failure
from sandboxrun.policy.schema import Policy
from sandboxrun.retries.steps import Attempt, next_step
from sandboxrun.store.keeping import prune_workspace, save_changes
from sandboxrun.store.retention import sweep_if_due
from sandboxrun.store.runs import Outcome, Report, Run
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.evaluation.commits import evaluate_commits
lazy from sandboxrun.git.commits import list_commits


def evaluate_and_land(
    admission: Admission, repository: Repository, run: Run, attempt: Attempt, reporter: Reporter
) -> Report:
    execution, change_set = reporter.execution, reporter.execution.change_set
    if len(change_set.changes) > durable.MAX_FSYNCS:
        durable.sync_in_background(run.files)
    sandbox = None  # the commands of checks run only after a success
    if execution.ending.exit_code == 0 and not execution.failure:
        sandbox = CheckSandbox(reporter.caller, admission.location, admission.rules, admission.request.choice)
    reporter = replace(reporter, commits=kept_commits(run))
    mode = git_mode(admission.policy, run)
    with_commits, files, plan = bool(reporter.commits) and mode == "commits", Verdict(), None

    def judge(merge: Merge) -> Verdict:
        nonlocal files
        files = evaluate(repository, merged_proposal(run, merge), sandbox)
        if not (reporter.commits or mode == "follow"):
            return files
        # Even commits that do not land now are evaluated, which stores the secrets in them.
        own_sandbox = None if mode == "scratch" else sandbox
        verdict = evaluate_commits(repository, run, files, own_sandbox, following=mode == "follow")
        return files if mode == "scratch" else verdict

    with evaluated(repository, run, change_set, judge) as (merge, verdict):
        reporter = replace(reporter, merge=merge, verdict=verdict)
        if mode == "follow":
            reporter, plan = plan_git(reporter, repository, run)
        decision = _decide(admission, repository, run, attempt, reporter, with_commits)
        if files.changes or files.discarded or change_set.findings or os.path.isdir(run.commits):
            save_changes(repository, run, merge, files, for_later=decision.outcome != "promoted")
        if _lands(decision.outcome, with_commits or bool(plan)):
            report = land(reporter, repository, run, decision, plan)
        else:
            report = reporter.conclude(decision)
    has_landed = report.outcome == "promoted"
    if decision.outcome == "promoted" and not has_landed:
        save_changes(repository, run, merge, files, for_later=True)
    with log.best_effort("tidy the run's folder"):
        prune_workspace(run, files.discarded + (() if has_landed else files.changes), execution.warm)
        if has_landed:
            sweep_if_due(run)
    if with_commits and _lands(report.outcome, with_commits):
        return land_commits(reporter, repository, run)
    return report


def git_mode(policy: Policy, run: Run) -> str:
    """Say what becomes of the commits now. They can be replayed only once, so that waits for the end of a live run."""
    is_deferred = policy.git.value == "commits" and run.folder != run.top
    return policy.git.value if os.path.isdir(run.commits) and not is_deferred else "scratch"


def kept_commits(run: Run) -> tuple[NewCommit, ...]:
    if not os.path.isdir(run.commits):
        return ()
    return list_commits(run)


def _decide(
    admission: Admission, repository: Repository, run: Run, attempt: Attempt, reporter: Reporter, with_commits: bool
) -> Decision:
    """Decide how an attempt ends, and what follows it. A security finding also locks the run's task."""
    request, execution, verdict = admission.request, reporter.execution, reporter.verdict
    outcome, number = _outcome(reporter, request.review, with_commits), request.pending_signal()
    decision = Decision(outcome)
    if execution.failure:
        decision = failure(request.caller, execution.failure)
    elif number and _lands(outcome, with_commits):
        decision = failure(request.caller, Interrupted(number))
    elif outcome == "unchanged" and not repository.earlier.count:
        decision = Decision(outcome, notes=unchanged_notes(admission.agent, request.argv))
    # A copy of a hidden file that the user has would only replace the real one.
    barred = [p for p, is_allowed in verdict.left_behind.items() if not (is_allowed or repository.survey.is_hidden(p))]
    for path in barred[:3] if reporter.event == "run" else ():
        copy = shlex.join(["cp", "-riT", f"{run.files}/{path}", f"{admission.location.repo}/{path}"])
        note = f"the policy does not let {path} land; to fetch it: {copy}"
        decision = replace(decision, notes=(*decision.notes, note))
    was_signalled = number or execution.ending.cause == "signal" or (execution.ending.exit_code or 0) > 128
    may_retry = decision.outcome == "refused" and not was_signalled
    step = next_step(verdict.findings, attempt.on_refusal if may_retry else "finish")
    if step == "escalate":
        return Decision("held", notes=("escalated: every attempt was refused, so a person must decide",), step=step)
    if step == "terminate" and request.task:
        lock_task(request.caller, admission.location, request.task, run.id)
        note = f"terminated by a security finding: the task stays locked until `sandboxrun unlock {request.task}`"
        decision = replace(decision, notes=(*decision.notes, note))
    return replace(decision, step=step)


def _outcome(reporter: Reporter, review: bool, with_commits: bool) -> Outcome:
    execution, verdict = reporter.execution, reporter.verdict
    has_work = bool(verdict.changes or reporter.git)
    if execution.ending.cause == "limit":
        return "stopped"
    if any_with("refuse", verdict.findings):
        return "refused"
    if execution.ending.exit_code:
        return "failed"
    if any_with("hold", verdict.findings) or (review and (has_work or with_commits)):
        return "held"
    return "promoted" if has_work else "unchanged"


def _lands(outcome: Outcome, with_commits: bool) -> bool:
    return outcome == "promoted" or (with_commits and outcome == "unchanged")
