"""Landing what has passed: under the repository's lock, within the quotas, and on the record."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain

from msgspec.structs import replace

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.lock import locked
from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.admission.lockdown import lockdown_findings
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.auditing.trail import record
from sandboxrun.pipeline.recovery import recover_first
from sandboxrun.pipeline.scene import Scene
from sandboxrun.store.report import Outcome, Report, with_error, with_outcome


def land(scene: Scene, report: Report, changes: Sequence[Change], event: str, *, overwrite: bool = False) -> Report:
    """A promotion writes its own audit record. Any other outcome is the caller's to record."""
    from sandboxrun.promotion.apply import promote
    from sandboxrun.promotion.conflicts import Conflict
    from sandboxrun.promotion.site import Site

    run, promoted = scene.run, with_outcome(report, "promoted")
    charge: AbstractContextManager[list[Finding]] = nullcontext([])
    try:
        if any(layer.settings.quotas for layer in scene.rules.policy.layers):
            from sandboxrun.pipeline.admission.quotas import charged_creations, creations

            made = creations(scene, changes)
            promoted = redacted(scene, replace(promoted, creations=tuple(chain(*made.values()))))
            charge = charged_creations(scene, made, report.user or "")
        with locked(run.repo_folder):
            recover_first(scene.caller, scene.survey.repo, run.repo_folder)
            if stopped := _by_lockdown(scene, report, event):
                return stopped
            with charge as refusals:
                if refusals:
                    return _stopped_by(report, refusals, "refused")
                promote(
                    Site(scene.survey.repo, run.repo_folder, run.folder),
                    changes,
                    record=lambda: record(scene.caller, run.state, event, promoted),
                    overwrite=overwrite,
                    progress=partial(scene.caller.progress, "applying"),
                )
    except Conflict as conflict:
        return _stopped_by(report, conflict.findings, "conflict")
    except SandboxrunError as error:
        return with_error(report, error)
    return promoted


def _by_lockdown(scene: Scene, report: Report, event: str) -> Report | None:
    """A run that was under way is held. Whoever asks now is denied."""
    findings = lockdown_findings(scene.caller, scene.run.state, "hold" if event == "run" else "refuse")
    return _stopped_by(report, findings, "held" if event == "run" else "denied") if findings else None


def _stopped_by(report: Report, findings: Iterable[Finding], outcome: Outcome) -> Report:
    return with_outcome(replace(report, findings=(*report.findings, *findings)), outcome)


def land_commits(scene: Scene, report: Report, event: str) -> Report:
    """Once the files, if there are any, have landed."""
    if not report.commits or report.outcome not in ("promoted", "unchanged"):
        return report
    from sandboxrun.pipeline.appraisal import commits

    try:
        return _by_lockdown(scene, report, event) or redacted(scene, commits.land(scene, report))
    except SandboxrunError as error:
        report = with_error(report, error)
        with suppress(SandboxrunError):
            record(scene.caller, scene.run.state, "commits", redacted(scene, report))
        return report
