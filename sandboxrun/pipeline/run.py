"""A run: admit, confine, judge, then land or keep, and record."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from sandboxrun.errors import SandboxrunError, explained
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline import settle
from sandboxrun.pipeline.admit import Grant, admit
from sandboxrun.pipeline.attempt import Attempt, attempt
from sandboxrun.pipeline.place import open_place
from sandboxrun.pipeline.recovery import recover_if_needed
from sandboxrun.pipeline.request import Request
from sandboxrun.pipeline.retention import sweep_if_due
from sandboxrun.pipeline.scene import Scene, open_scene
from sandboxrun.pipeline.trail import record
from sandboxrun.store.report import Outcome, Problem, Program, Report
from sandboxrun.store.runs import Run, Start, create_run, new_id


def run(request: Request) -> Report:
    """Every outcome is a report, errors too."""
    report = Report(command=Program(request.argv))
    place = None
    try:
        place = open_place(request.caller)
        report = replace(report, repo=place.repo)
        recover_if_needed(request.caller, place.repo, place.folder)
        grant = admit(request, place)
        report = replace(report, policy=grant.policy.base.path)
        start = Start(place.repo, request.argv, grant.sources, grant.agent.profile.discard)
        with create_run(place.folder, new_id(), start) as kept:
            report = _run(grant, kept, report)
    except (SandboxrunError, OSError) as error:
        report = with_error(report, error)
    if place and report.outcome != "promoted":
        try:
            record(place.state, "run", report)
        except SandboxrunError as error:
            return report if report.error else with_error(report, error)
    return report


def with_error(report: Report, error: SandboxrunError | OSError) -> Report:
    cause = explained(error)
    return replace(report, outcome="error", exit_code=cause.exit_code, error=Problem(cause.message, cause.hint))


def _run(grant: Grant, kept: Run, report: Report) -> Report:
    try:
        scene = open_scene(grant.request.caller, kept, grant.place.repo, grant.rules)
        result = attempt(grant, scene)
    except BaseException as error:
        if not kept.has_begun() or getattr(error, "exit_code", None) in (126, 127):
            remove(kept.folder)
        raise
    report = replace(
        report,
        run=kept.id,
        command=Program(grant.request.argv, result.ending.exit_code),
        isolation=result.isolation,
        workspace=result.workspace,
        network=tuple(msgspec.to_builtins(result.contacts)),
        commands=result.commands,
        not_checked=tuple(result.not_checked),
    )
    try:
        report = _settle(grant, scene, result, report)
    except (SandboxrunError, OSError) as error:
        report = with_error(report, error)
    with suppress(OSError):  # on a full disk the run is listed as interrupted, with all its work
        kept.save_report(report)
    return report


def _settle(grant: Grant, scene: Scene, result: Attempt, report: Report) -> Report:
    verdict = settle.appraise(scene, result.change_set)
    report = settle.with_verdict(replace(report, notes=tuple(scene.notes)), verdict, result.findings)
    report = settle.with_outcome(report, _outcome(report, result, grant.request.review))
    if verdict.changes or verdict.discarded:
        settle.save_changes(scene, result.change_set, verdict, for_later=report.outcome != "promoted")
    if report.outcome == "promoted":
        try:
            report = settle.land(scene, report, verdict.changes, "run")
        except SandboxrunError as error:
            report = with_error(report, error)
        if report.outcome == "conflict":
            settle.save_changes(scene, result.change_set, verdict, for_later=True)
    with suppress(OSError):
        settle.tidy(scene, verdict.discarded + (() if report.outcome == "promoted" else verdict.changes))
        if report.outcome == "promoted":
            sweep_if_due(scene.run)
    return report


def _outcome(report: Report, result: Attempt, review: bool) -> Outcome:
    if result.ending.cause == "limit":
        return "stopped"
    if settle.has(report, "refuse"):
        return "refused"
    if result.ending.exit_code:
        return "failed"
    if not report.changes:
        return "unchanged"
    return "held" if review or settle.has(report, "hold") else "promoted"
