"""Landing a kept run: judging it again, in part or as a whole."""

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.admission.admit import check_policy_requirements, judge_user
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.caller import Caller
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.evaluation.evaluate import Proposal, evaluate_part, judge_paths
from sandboxrun.git.refs import with_branches
from sandboxrun.judge.findings import any_with
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.result import Merge
from sandboxrun.pipeline.kept import open_kept, reload_env_file, reporter_for
from sandboxrun.pipeline.landing import evaluated, land, land_commits, plan_git
from sandboxrun.pipeline.outcome import kept_commits
from sandboxrun.pipeline.reporting import Decision, Reporter
from sandboxrun.policy.load import parse_policy, under_policy
from sandboxrun.repo.state import Location
from sandboxrun.store.kept import (
    KeptRun,
)
from sandboxrun.store.runs import Report
from sandboxrun.workspace.repository import Repository, compile_rules


class ApplyOptions(Struct, frozen=True, kw_only=True):
    policy: str | None = None  # instead of the one that is stored with the run
    only: Sequence[str] = ()
    only_allowed: bool = False
    overwrite: bool = False
    markers: bool = False
    commits: bool = False


def apply_run(caller: Caller, reference: str, options: ApplyOptions) -> Report:
    """Evaluate a kept run again and land it. This is the approval that a hold waits for, but it lifts no refusal."""
    with open_kept(caller, reference) as kept:
        reload_env_file(caller, kept.start)
        location, sources = Location(kept.start.repo, kept.run.state), kept.start.sources
        if options.policy:
            sources = under_policy(sources, options.policy, caller.cwd, caller.environ)
        reporter, policy = reporter_for(caller, kept, "apply", sources), parse_policy(sources)
        denials = list(judge_user(policy, kept.report.user or "", caller)) if options.policy else []
        if policy.requires and not denials:  # an approval may have been withdrawn since the run
            rules = compile_rules(policy, location.repo)
            required = check_policy_requirements(caller, location, rules, kept.start.choice)
            sources, denials = (*sources, required.layer), list(required.findings)
        with kept.repository(caller, sources) as repository:
            if denials:
                waiting = judge_paths(repository, Proposal(reporter.execution.change_set, kept.run.files)).changes
                report = replace(reporter, verdict=Verdict(waiting)).conclude(Decision("denied", denials))
            else:
                report = _evaluate_and_land(reporter, repository, kept, options)
    deliver_to_sinks(caller, location.state, policy, report)
    return report


def _evaluate_and_land(reporter: Reporter, repository: Repository, kept: KeptRun, options: ApplyOptions) -> Report:
    run, is_whole, mode = kept.run, not (options.only or options.only_allowed), repository.policy.git.value
    sandbox = CheckSandbox(reporter.caller, Location(repository.path, run.state), repository.rules, kept.start.choice)
    commits, plan = with_branches(reporter.commits or kept_commits(run), kept.git), None
    following = is_whole and mode == "follow" and os.path.isdir(run.commits) and not kept.git
    with_commits = bool(commits) and (options.commits or (is_whole and mode == "commits"))

    def judge(merge: Merge) -> Verdict:
        files = evaluate_part(repository, run, merge, sandbox, options.only, options.only_allowed)
        if not (following or with_commits):
            return files
        from sandboxrun.evaluation.commits import evaluate_commits

        done = {change.path for change in kept.landed}
        is_charged = done.__contains__ if following or not all(commit.branch for commit in commits) else bool
        verdict = evaluate_commits(repository, run, files, sandbox, is_charged, following=following)
        return (
            evaluate_commits(repository, run, verdict, sandbox, is_charged) if following and with_commits else verdict
        )

    waiting = reporter.execution.change_set
    with evaluated(repository, run, waiting, judge, markers=options.markers) as (merge, verdict):
        reporter = replace(reporter, merge=merge, verdict=verdict, commits=commits)
        if any_with("refuse", reporter.verdict.findings):
            return reporter.conclude(Decision("refused"))
        if following:
            reporter, plan = plan_git(reporter, repository, run)
        warnings = tuple(finding for finding in reporter.verdict.findings if finding.action == "warn")
        reporter = replace(reporter, verdict=replace(reporter.verdict, findings=warnings))
        decision = Decision("promoted" if reporter.verdict.changes or reporter.git else "unchanged")
        if decision.outcome == "unchanged" and not with_commits:
            return reporter.conclude(decision)
        report = land(reporter, repository, run, decision, plan, overwrite=options.overwrite)
    if with_commits and report.outcome == decision.outcome:
        report = land_commits(reporter, repository, run)
        run.save_report(replace(kept.report, commits=report.commits))
    return report
