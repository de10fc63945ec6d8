"""Trying a softly refused run again, rung by rung."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.fs.durable import write_all
from sandboxrun.judge import selection
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.ladder import Step, reduced_profile
from sandboxrun.pipeline.admission.admit import Grant, narrowed
from sandboxrun.pipeline.retry import Retry
from sandboxrun.policy.load import with_profile
from sandboxrun.sandbox.replay import Replay
from sandboxrun.store.report import Report
from sandboxrun.store.runs import find_run

# One attempt: its grant, its report so far, the rung that a soft refusal would lead to, and what it starts from.
Attempter = Callable[[Grant, Report, Step, Retry | None], Report]
_MAX_TOLD = 50


def climb(grant: Grant, blank: Report, steps: list[Step], attempt: Attempter) -> Report:
    """Returns the last attempt's report. Only that attempt's output reaches stdout."""
    stdin, stdout, stderr = grant.request.streams
    profile = reduced_profile(grant.policy)
    reduced = narrowed(grant, with_profile(grant.sources, profile)) if profile else grant
    retry = None
    told: list[str] = []
    with tempfile.TemporaryFile(dir=grant.place.state) as spool:
        replay = Replay(stdin, spool.fileno())
        for number, rung in enumerate(steps, 1):
            with replay.from_the_start() as source, tempfile.TemporaryFile(dir=grant.place.state) as output:
                streams = (source, stdout if rung == "escalate" else output.fileno(), stderr)
                current = replace(grant, request=replace(grant.request, streams=streams))
                report = attempt(current, replace(blank, attempt=number, notes=tuple(told)), rung, retry)
                if report.step not in ("reprompt", "reduce"):
                    _copy_out(output.fileno(), stdout)
                    break
            if report.step == "reduce":
                grant = replace(reduced, request=replace(reduced.request, review=True))
            again = f"once more under the profile '{profile}', for review" if report.step == "reduce" else "again"
            told.append(f"attempt {number} (run {report.run}) was refused, and tried {again}")
            reasons = _reasons(report)
            message = f"attempt {number} was refused ({reasons[0]}{', …' * (len(reasons) > 1)}); trying {again}"
            grant.request.caller.notify(Finding("recovery", "warn", message))
            retry = _retry(grant, report, reasons)
    return report


def _reasons(report: Report) -> list[str]:
    refusals = [finding for finding in report.findings if finding.action == "refuse"][:_MAX_TOLD]
    return [f"{f.path}: {f.message}" if f.path else f.message for f in refusals]


def _retry(grant: Grant, report: Report, reasons: list[str]) -> Retry:
    run = find_run(grant.place.state, grant.place.folder, str(report.run))
    landing = {change.path for change in report.changes}
    refused = {finding.path for finding in report.findings if finding.action == "refuse" and finding.path}
    changes = selection.without([c for c in run.load_changes().changes if c.path in landing], refused)
    feedback = (
        "sandboxrun refused your previous attempt at this task:\n"
        + "".join(f"- {reason}\n" for reason in reasons)
        + "Your permitted changes are still in place, and the others are gone. Finish without repeating these.\n"
    )
    return Retry(feedback, run.files, changes)


def _copy_out(spool: int, stdout: int) -> None:
    position = 0
    with suppress(OSError):  # a reader that has left changes no outcome
        while chunk := os.pread(spool, 1 << 20, position):
            write_all(stdout, chunk)
            position += len(chunk)
