"""Landing a kept run or a part of it, and taking a landed run back."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.admission.admit import check_policy_requirements, judge_user
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.caller import Caller
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.evaluation.evaluate import Proposal, judge_paths
from sandboxrun.evaluation.parts import evaluate_part
from sandboxrun.fs.durable import locked
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import any_with
from sandboxrun.judge.verdict import Verdict
from sandboxrun.network.plan import Contact
from sandboxrun.pipeline.kept import open_kept, reload_env_file
from sandboxrun.pipeline.landing import land, land_commits, recover_first
from sandboxrun.pipeline.outcome import with_verdict
from sandboxrun.pipeline.reporting import Decision, Origin, Reporter
from sandboxrun.policy.load import Source, fingerprint, is_literal, named_path, parse_policy, read_sources
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.transaction import undo as undo_promotion
from sandboxrun.repo.state import Location
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.runs import Report
from sandboxrun.workspace.repository import Repository, compile_rules, learn_secrets


class ApplyOptions(Struct, frozen=True, kw_only=True):
    policy: str | None = None  # instead of the one that is stored with the run
    only: Sequence[str] = ()
    only_allowed: bool = False
    overwrite: bool = False
    commits: bool = False


def apply(caller: Caller, reference: str, options: ApplyOptions) -> Report:
    """Evaluate a kept run again and land it. This is the approval that a hold waits for, but it lifts no refusal."""
    with open_kept(caller, reference) as kept:
        reload_env_file(caller, kept.start)
        location, sources = Location(kept.start.repo, kept.run.state), kept.start.sources
        if options.policy:  # what the run's circumstances hid or froze stays so under any policy
            sources = (*read_sources(options.policy, caller.cwd, caller.environ), *filter(is_literal, sources))
        reporter, policy = _reporter(caller, kept, "apply", sources), parse_policy(sources)
        denials = list(judge_user(policy, kept.report.user or "", caller)) if options.policy else []
        if policy.requires and not denials:  # an approval may have been withdrawn since the run
            required = check_policy_requirements(
                caller, location, compile_rules(policy, location.repo), kept.start.choice
            )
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
    run, is_whole = kept.run, not (options.only or options.only_allowed)
    sandbox = CheckSandbox(reporter.caller, Location(repository.path, run.state), repository.rules, kept.start.choice)
    files = evaluate_part(repository, run, reporter.execution.change_set, sandbox, options.only, options.only_allowed)
    with_commits = options.commits or (is_whole and repository.policy.git.value == "commits")
    landed = {change.path for change in kept.landed}
    reporter = with_verdict(reporter, repository, run, files, sandbox, with_commits=with_commits, landed=landed)
    verdict, with_commits = reporter.verdict or files, with_commits and bool(reporter.commits)
    if any_with("refuse", verdict.findings):
        return reporter.conclude(Decision("refused"))
    warnings = tuple(finding for finding in verdict.findings if finding.action == "warn")
    reporter = replace(reporter, verdict=replace(verdict, findings=warnings))
    if not (files.changes or with_commits):
        return reporter.conclude(Decision("unchanged"))
    decision = Decision("promoted" if files.changes else "unchanged")
    report = land(reporter, repository, run, decision, overwrite=options.overwrite)
    if with_commits and report.outcome == decision.outcome:
        report = land_commits(reporter, repository, run)
        run.save_report(replace(kept.report, commits=report.commits))
    return report


def undo(caller: Caller, reference: str) -> Report:
    """Take back all that a run has landed. The report lists those changes, and the run is then kept as if held."""
    with open_kept(caller, reference) as kept, locked(kept.run.repo_folder):
        reload_env_file(caller, kept.start)
        location, policy = Location(kept.start.repo, kept.run.state), parse_policy(kept.start.sources)
        recover_first(caller, location)
        learn_secrets(caller, location, policy)
        reporter, reports = _reporter(caller, kept, "undo", kept.start.sources), list[Report]()
        execution = replace(reporter.execution, change_set=ChangeSet(), programs=(), contacts=())
        reporter = replace(reporter, execution=execution, verdict=Verdict(kept.landed))
        try:
            progress = partial(caller.on_progress, "undoing")
            undo_promotion(
                kept.site, record=lambda: reports.append(reporter.record(Decision("undone"))), progress=progress
            )
        except Conflict as conflict:
            reports.append(reporter.record(Decision("conflict", conflict.findings)))
    deliver_to_sinks(caller, location.state, policy, reports[-1])
    return reports[-1]


def _reporter(caller: Caller, kept: KeptRun, event: str, sources: tuple[Source, ...]) -> Reporter:
    """Start a new report from what the stored one says of the run's origin and its command."""
    report = kept.report
    origin = msgspec.convert(report, Origin, from_attributes=True)
    execution = Execution(
        ending=Ending(report.command.exit_code),
        isolation=report.isolation,
        workspace=report.workspace,
        change_set=kept.waiting_changes(),
        programs=report.commands,
        contacts=tuple(Contact(**contact) for contact in report.network),
    )
    origin = replace(origin, policy=named_path(sources), policy_hash=fingerprint(sources))
    return Reporter(caller, kept.run.state, event, origin, execution, commits=report.commits)
