"""From a finished attempt to its outcome."""

from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.agents.aftermath import unchanged_notes
from sandboxrun.errors import SandboxrunError
from sandboxrun.judge import ladder
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.content import SECRET
from sandboxrun.judge.verdict import Verdict
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.pipeline.admission.entry import lock_task
from sandboxrun.pipeline.appraisal import settle
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.auditing.trail import record
from sandboxrun.pipeline.confinement.attempt import Attempt
from sandboxrun.pipeline.interruption import cut_short, pending_signal
from sandboxrun.pipeline.landing import land, land_commits
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.scene import Scene
from sandboxrun.store.report import Outcome, Report, with_error, with_outcome


def decide(grant: Grant, scene: Scene, result: Attempt, report: Report, rung: ladder.Step) -> Report:
    """Judge the attempt, land or keep its work, and record it."""
    lasting = (redacted(scene, finding) for finding in result.findings if finding.action != "warn")
    change_set = replace(result.change_set, findings=(*result.change_set.findings, *lasting))  # for `apply` too
    verdict = settle.appraise(scene, change_set, thorough=result.ending.exit_code == 0)
    with_commits = settle.lands_commits(scene)
    report = settle.with_verdict(report, verdict, [finding for finding in result.findings if finding.action == "warn"])
    report = settle.with_commits(scene, report, judged=with_commits)
    report = with_outcome(report, _outcome(report, result, grant.request.review, with_commits))
    number = pending_signal(grant.request.interrupts)
    if number and (report.outcome == "promoted" or (with_commits and report.outcome == "unchanged")):
        report = cut_short(report, number)
    report = _with_step(grant, report, "finish" if number or result.ending.cause == "signal" else rung)
    change_set = _with_secrets(scene, change_set, verdict, report)
    notes = unchanged_notes(grant.agent, grant.request.argv) if report.outcome == "unchanged" else ()
    report = redacted(scene, replace(report, notes=(*report.notes, *scene.notes, *notes)))
    if verdict.changes or verdict.discarded or change_set.findings:
        settle.save_changes(scene, change_set, verdict, for_later=report.outcome != "promoted")
    if report.outcome == "promoted":
        report = land(scene, report, verdict.changes, "run")
        if report.outcome != "promoted":
            settle.save_changes(scene, change_set, verdict, for_later=True)
    if report.outcome != "promoted":
        report = recorded(scene.caller, grant.place, report)
    with suppress(OSError):
        settle.tidy(scene, verdict.discarded + (() if report.outcome == "promoted" else verdict.changes))
        if report.outcome == "promoted":
            from sandboxrun.pipeline.afterwards.retention import sweep_if_due

            sweep_if_due(scene.run)
    return land_commits(scene, report, "run") if with_commits else report


def _with_secrets(scene: Scene, change_set: ChangeSet, verdict: Verdict, report: Report) -> ChangeSet:
    """A secret stays one, though `apply` may lack the variable, or find the env file changed."""
    if report.commits and not (settle.lands_commits(scene) and report.exit_code == 0):
        from sandboxrun.pipeline.appraisal.commits import remember_secrets

        remember_secrets(scene)
    secrets = (finding for finding in verdict.findings if finding.rule == SECRET)
    return replace(change_set, findings=tuple(dict.fromkeys((*change_set.findings, *secrets))))


def _outcome(report: Report, result: Attempt, review: bool, with_commits: bool) -> Outcome:
    if result.ending.cause == "limit":
        return "stopped"
    if settle.has(report, "refuse"):
        return "refused"
    if result.ending.exit_code:
        return "failed"
    if settle.has(report, "hold") or (review and (report.changes or (with_commits and report.commits))):
        return "held"
    return "promoted" if report.changes else "unchanged"


def _with_step(grant: Grant, report: Report, rung: ladder.Step) -> Report:
    is_retriable = report.outcome == "refused" and (report.command.exit_code or 0) <= 128  # not ended by a signal
    step = ladder.next_step(ladder.grade(report.findings), rung if is_retriable else "finish")
    report = replace(report, step=step)
    if step == "escalate":
        note = "escalated: every attempt was refused, so a person must decide"
        return with_outcome(replace(report, notes=(*report.notes, note)), "held")
    if step == "terminate" and (task := grant.request.task):
        lock_task(grant.request.caller, grant.place, task, report.run)
        note = f"terminated by a security finding: the task stays locked until `sandboxrun unlock {task}`"
        return replace(report, notes=(*report.notes, note))
    return report


def recorded(caller: Caller, place: Place, report: Report) -> Report:
    try:
        record(caller, place.state, "run", report)
    except SandboxrunError as error:
        return report if report.error else with_error(report, error)
    return report
