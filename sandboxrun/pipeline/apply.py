"""Landing a kept run: judging it again, in part or as a whole."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from sandboxrun.admission.admit import check_policy_requirements, judge_user
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.caller import Caller
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.evaluation.evaluate import Proposal, evaluate_part, judge_paths
from sandboxrun.git.refs import with_branches
from sandboxrun.judge.findings import Finding, any_with
from sandboxrun.judge.verdict import Verdict
from sandboxrun.live.control import ControlRequest, ask_if_live
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.merging.result import Merge
from sandboxrun.pipeline.kept import open_kept, reporter_for
from sandboxrun.pipeline.landing import evaluated, land, land_commits, plan_git
from sandboxrun.pipeline.outcome import git_mode, kept_commits
from sandboxrun.pipeline.reporting import Decision, Reporter
from sandboxrun.policy.load import Source, parse_policy, under_policy
from sandboxrun.store.kept import KeptRun, reload_env_file
from sandboxrun.store.runs import Report, combine_reports
from sandboxrun.workspace.repository import Repository, compile_rules
lazy from sandboxrun.evaluation.commits import evaluate_commits


class ApplyOptions(Struct, frozen=True, kw_only=True):
    policy: str | None = None  # instead of the one that is stored with the run
    only: Sequence[str] = ()
    only_allowed: bool = False
    overwrite: bool = False
    markers: bool = False
    commits: bool = False


def apply_run(caller: Caller, reference: str, options: ApplyOptions) -> Report:
    """Evaluate a run again and land it. This is the approval that a hold waits for, but it lifts no refusal."""
    run, reply = ask_if_live(caller, reference, ControlRequest("apply", caller.cwd, asdict(options)))
    if reply and reply.report:
        return reply.report
    with open_kept(caller, run.id) as kept:
        reload_env_file(caller, kept.start)
        reports = []
        for part in (*(() if options.only else kept.undone_landings()), kept):
            reports.append(_apply_part(caller, part, options))
            restore_unmerged(part.run)
            if reports[-1].exit_code:
                break
    return combine_reports(reports)


def recheck_conditions(
    caller: Caller, kept: KeptRun, sources: tuple[Source, ...], user: str | None
) -> tuple[tuple[Source, ...], list[Finding]]:
    """Return the layers to judge by, and the denials. An approval may have been withdrawn since the run began."""
    policy = parse_policy(sources, (location := kept.location).policy_cache)
    denials = [] if user is None else list(judge_user(policy, user, caller))
    if denials or not policy.requires:
        return sources, denials
    required = check_policy_requirements(caller, location, compile_rules(policy, location.repo), kept.start.choice)
    return (*sources, required.layer), list(required.findings)


def _apply_part(caller: Caller, kept: KeptRun, options: ApplyOptions) -> Report:
    sources = kept.start.sources
    if options.policy:
        sources = under_policy(sources, options.policy, caller.cwd, caller.environ)
    reporter = reporter_for(caller, kept, "apply", sources)
    layers, denials = recheck_conditions(caller, kept, sources, (kept.report.user or "") if options.policy else None)
    with kept.repository(caller, parse_policy(layers, kept.location.policy_cache)) as repository:
        report = evaluate_and_apply(reporter, repository, kept, options, denials)
    deliver_to_sinks(caller, kept.run.state, repository.policy, report)
    return report


def evaluate_and_apply(
    reporter: Reporter, repository: Repository, kept: KeptRun, options: ApplyOptions, denials: list[Finding]
) -> Report:
    if denials:
        paths = judge_paths(repository, Proposal(reporter.execution.change_set, kept.run.files))
        return replace(reporter, verdict=Verdict(paths.changes)).conclude(Decision("denied", denials))
    run, is_whole, mode = kept.run, not (options.only or options.only_allowed), git_mode(repository.policy, kept.run)
    sandbox = CheckSandbox(reporter.caller, kept.location, repository.rules, kept.start.choice)
    commits, plan = with_branches(reporter.commits or kept_commits(run), kept.git), None
    following = is_whole and mode == "follow" and not kept.git
    with_commits = bool(commits) and ((is_whole and mode == "commits") or (options.commits and run.folder == run.top))

    def judge(merge: Merge) -> Verdict:
        files = evaluate_part(repository, run, merge, sandbox, options.only, options.only_allowed)
        if not (following or with_commits):
            return files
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
