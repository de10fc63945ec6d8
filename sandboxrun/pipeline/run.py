"""A run: admit, confine, judge, then land or keep, and record."""

import os
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.tree import remove
from sandboxrun.judge import ladder, selection
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.pipeline.admission.admit import Grant, admit, claimed_user
from sandboxrun.pipeline.admission.entry import enter
from sandboxrun.pipeline.appraisal import settle
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.confinement import history
from sandboxrun.pipeline.confinement.attempt import Attempt, attempt
from sandboxrun.pipeline.interruption import Interrupted, cut_short, pending_signal
from sandboxrun.pipeline.outcome import decide, recorded
from sandboxrun.pipeline.place import Place, open_place
from sandboxrun.pipeline.recovery import recover_if_needed
from sandboxrun.pipeline.request import Request, check_request
from sandboxrun.pipeline.retry import Retry
from sandboxrun.pipeline.scene import Scene, open_scene
from sandboxrun.policy.load import fingerprint, named_path
from sandboxrun.store.report import Program, Report, with_error, with_outcome
from sandboxrun.store.runs import Run, Start, create_run, new_id


def run(request: Request) -> Report:
    """Every outcome is a report, errors too."""
    report = Report(
        command=Program(request.argv),
        uid=os.getuid(),
        user=claimed_user(request),
        labels=request.labels,
        task=request.task,
    )
    place = grant = None
    try:
        check_request(request)
        if request.env_file:
            from sandboxrun.pipeline.admission.env_file import with_env_file

            request = replace(request, caller=with_env_file(request.caller, request.env_file))
        place = open_place(request.caller)
        report = replace(report, repo=place.repo)
        recover_if_needed(request.caller, place.repo, place.folder)
        grant, denials = enter(admit(request, place))
        report = replace(report, policy=named_path(grant.sources), parents=grant.parents, required=grant.required)
        report = replace(report, policy_hash=fingerprint(grant.sources))
        if denials:
            report = _never_ran(request, place, grant, with_outcome(replace(report, findings=tuple(denials)), "denied"))
        elif (rungs := ladder.rungs(grant.policy)) == ["finish"] or request.bundle is not None:
            report = _attempt(grant, report, "finish", None)
        else:
            from sandboxrun.pipeline.ladder import climb

            report = climb(grant, report, rungs, _attempt)
    except (SandboxrunError, OSError) as error:
        report = _never_ran(request, place, grant, with_error(report, error))
    except Interrupted as interruption:
        report = _never_ran(request, place, grant, cut_short(report, interruption.number))
    if grant:
        settle.announce(request.caller, grant.place.state, grant.policy, report)
    return report


def _never_ran(request: Request, place: Place | None, grant: Grant | None, report: Report) -> Report:
    from sandboxrun.pipeline.unstarted import without_secrets

    report = without_secrets(request, place, grant.policy if grant else None, report)
    return recorded(request.caller, place, report) if place else report


def _attempt(grant: Grant, report: Report, rung: ladder.Step, retry: Retry | None) -> Report:
    """Each attempt is a run of its own, kept and recorded as such."""
    place, caller = grant.place, grant.request.caller
    with create_run(place.folder, new_id()) as kept:
        try:
            scene = open_scene(caller, kept, place.repo, grant.rules)
            kept.save_start(_start(grant, scene))
            if number := pending_signal(grant.request.interrupts):
                raise Interrupted(number)
            result = _changes(grant, scene, retry)
        except BaseException as error:
            if not kept.has_begun() or getattr(error, "exit_code", None) in (126, 127):
                remove(kept.folder)
            raise
        report = _with_attempt(report, kept, result)
        try:
            report = decide(grant, scene, result, report, rung)
        except (SandboxrunError, OSError) as error:
            # With no report saved, it is listed as interrupted, and keeps its work.
            return recorded(caller, place, redacted(scene, with_error(report, error)))
        with suppress(OSError):
            kept.save_report(report)
    return report


def _start(grant: Grant, scene: Scene) -> Start:
    request = grant.request
    argv, user = redacted(scene, (request.argv, claimed_user(request)))
    env_file = request.env_file and os.path.realpath(os.path.join(request.caller.cwd, request.env_file))
    return Start(grant.place.repo, argv, grant.sources, grant.agent.profile.discard, grant.parents, user, env_file)


def _changes(grant: Grant, scene: Scene, retry: Retry | None) -> Attempt:
    if grant.request.bundle is not None:
        from sandboxrun.pipeline.hand_off.arrival import arrive

        return arrive(scene, grant.request.bundle)
    result = attempt(grant, scene, retry and _permitted(scene, retry))
    result.change_set = history.conclude(scene, result.change_set, [program.argv for program in result.commands])
    return result


def _permitted(scene: Scene, retry: Retry) -> Retry:
    """The policy may be narrower than it was for the attempt before."""
    findings = settle.verdict_on(scene, ChangeSet(retry.changes)).findings
    refused = {finding.path for finding in findings if finding.action == "refuse" and finding.path}
    return replace(retry, changes=selection.without(retry.changes, refused))


def _with_attempt(report: Report, kept: Run, result: Attempt) -> Report:
    return replace(
        report,
        run=kept.id,
        command=Program(report.command.argv, result.ending.exit_code),
        isolation=result.isolation,
        workspace=result.workspace,
        network=tuple(msgspec.to_builtins(result.contacts)),
        commands=result.commands,
        not_checked=tuple(result.not_checked),
    )
