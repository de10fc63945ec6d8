"""Taking back what a run has landed."""

from functools import partial

from msgspec.structs import replace

from sandboxrun.admission.recovery import recover_under_lock
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.caller import Caller
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.judge.remarks import WITHDRAWN
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.bases import base_of, copy_bases
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.network.plan import Usage
from sandboxrun.pipeline.kept import open_landings, reporter_for
from sandboxrun.pipeline.reporting import Decision, Reporter
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.journal import UNDO
from sandboxrun.promotion.series import undo_conflicts
from sandboxrun.promotion.transaction import undo as undo_promotion
from sandboxrun.store.kept import KeptRun, register_secrets_of, reload_env_file
from sandboxrun.store.runs import Report, combine_reports


def undo_run(caller: Caller, reference: str, *, last: bool = False) -> Report:
    """Take back all of a run's landings, or only the last. Their changes are then kept as if held."""
    with open_landings(caller, reference) as kept, locked(kept.run.repo_folder):
        reload_env_file(caller, kept.start)
        recover_under_lock(caller, kept.location)
        register_secrets_of(caller, kept)
        parts = [part for part in (*kept.landings(), kept) if part.landed or part.git] or [kept]
        parts, reports = parts[-1:] if last else parts, []
        caller.defer_signals()
        if len(parts) > 1 and (findings := undo_conflicts([part.site for part in parts])):
            note = f"to take back only the latest landing: sandboxrun undo {kept.run.id} --last"
            reports.append(_reporter(caller, kept).record(Decision("conflict", findings, (note,))))
        while parts and not (reports and reports[-1].exit_code):
            reports.append(_undo_part(caller, parts.pop(), is_final=kept.report.outcome == "running"))
    deliver_to_sinks(caller, kept.run.state, kept.policy, reports[-1])
    return combine_reports(reports)


def _undo_part(caller: Caller, kept: KeptRun, *, is_final: bool) -> Report:
    """Take back one landing. A live run goes on from the result, so there the landing is never applied again."""
    reporter, reports = _reporter(caller, kept), list[Report]()
    progress, undone = partial(caller.on_progress, "undoing"), Decision("undone", notes=(WITHDRAWN,) * is_final)
    unchanged = (change.path for change in kept.landed if not change.stale)
    copy_bases(f"{kept.run.folder}/{UNDO}", kept.run, (path for path in unchanged if not base_of(kept.run, path)))
    try:
        undo_promotion(kept.site, record=lambda: reports.append(reporter.record(undone)), progress=progress)
    except Conflict as conflict:
        return reporter.record(Decision("conflict", conflict.findings))
    restore_unmerged(kept.run)
    if is_final:
        durable.replace(kept.run.withdrawn, b"")
    return reports[-1]


def _reporter(caller: Caller, kept: KeptRun) -> Reporter:
    reporter = reporter_for(caller, kept, "undo", kept.start.sources)
    execution = replace(reporter.execution, programs=(), contacts=(), usage=Usage())
    git = [update.reversed() for update in kept.git]
    return replace(reporter, execution=execution, verdict=Verdict(kept.landed), git=git)
