"""A run: admit it, run its command, evaluate the changes, land or keep them, and record the outcome."""

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.admission.admit import Admission, Request, admit, locate, nearest_policy
from sandboxrun.admission.recovery import recover_if_needed
from sandboxrun.agents.profile import NO_AGENT
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.errors import CommandNotRunnable, Interrupted
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.execute import execute
from sandboxrun.pipeline.outcome import evaluate_and_land
from sandboxrun.pipeline.reporting import Decision, Origin, Reporter, failure
from sandboxrun.repo.state import Location
from sandboxrun.retries.steps import Attempt, planned_steps
from sandboxrun.sandbox.outside import keep_outside_work
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.moved import follow_move
from sandboxrun.store.runs import Report, create_run
from sandboxrun.workspace.repository import open_repository, register_secrets
lazy from sandboxrun.live.progress import standing_landings
lazy from sandboxrun.pipeline.kept import open_kept
lazy from sandboxrun.retries.loop import run_with_retries
lazy from sandboxrun.retries.resume import going_on_from, resume_notes


def run(request: Request) -> Report:
    """Carry out a request. Every outcome is returned as a report, and so is every error."""
    caller, location, admission = request.caller, None, None
    try:
        caller.allow_signals()
        location = locate(request)
        follow_move(location, caller.environ)
        recover_if_needed(caller, location)
        attempt = Attempt()
        if request.start_from is not None:
            with open_kept(caller, request.start_from) as kept:
                request, attempt = going_on_from(request, location, kept)
        admission = admit(request, location)
        if admission.denials:
            report = _never_started(request, location, admission, None)
        elif (steps := planned_steps(admission.policy)) == ["finish"] or request.bundle is not None:
            report = _run_attempt(admission, attempt)
        else:
            report = run_with_retries(admission, attempt, steps, _run_attempt)
    except (Exception, Interrupted) as error:
        report = _never_started(request, location, admission, error)
    if admission:
        deliver_to_sinks(caller, admission.location.state, admission.policy, report)
    return report


def _run_attempt(admission: Admission, attempt: Attempt) -> Report:
    """Take one attempt through the stages. Each attempt is stored and recorded as a run of its own."""
    request, caller, location = admission.request, admission.request.caller, admission.location
    with create_run(location.folder) as run:
        origin = replace(_origin(request, location, admission), run=run.id, attempt=attempt.number)
        reporter, execution = Reporter(caller, location.state, "run", origin), None
        try:
            repository = open_repository(caller, location.repo, admission.rules, run)
            for checkout in repository.checkouts[:1]:
                checkout.prefetch_config()
            run.save_start(admission.start_record())
            caller.on_start(run.id)
            caller.allow_signals()
            execution = execute(admission, repository, run, attempt, origin)  # returns once every process is gone
            outside = keep_outside_work(repository, run, execution.home) if execution.home else ()
            reporter = replace(reporter, execution=replace(execution, notes=(*execution.notes, *outside)))
            if repository.earlier.count:
                reporter = replace(reporter, earlier=standing_landings(run))
            report = evaluate_and_land(admission, repository, run, attempt, reporter)
        except BaseException as error:
            if not execution and (not run.has_begun() or isinstance(error, CommandNotRunnable)):
                remove(run.folder)
                raise
            if not isinstance(error, Exception | Interrupted):
                raise
            # No report is saved, so the next command that opens this run finds its work again.
            decision, note = failure(caller, error), f"the command's work is kept: see `sandboxrun show {run.id}`"
            return reporter.conclude(replace(decision, notes=(*decision.notes, note)))
        report = _with_resume_hint(admission, report)
        with log.best_effort("save the report"):
            run.save_report(report)
    return report


def _never_started(
    request: Request, location: Location | None, admission: Admission | None, error: Exception | Interrupted | None
) -> Report:
    """Report a denial or an error. The command line is recorded, so the repository's secrets must be known first."""
    caller, state = request.caller, location.state if location else None
    if location:
        register_secrets(caller, location, admission.policy if admission else nearest_policy(request, location))
    decision = failure(caller, error) if error else Decision("denied", admission.denials if admission else ())
    return Reporter(caller, state, "run", _origin(request, location, admission)).conclude(decision)


def _origin(request: Request, location: Location | None, admission: Admission | None) -> Origin:
    origin = Origin(
        command=Program(request.argv),
        repo=location.repo if location else None,
        user=request.claimed_user,
        labels=request.labels,
        task=request.task,
    )
    if not admission:
        return origin
    origin = origin.under(admission.sources, admission.policy)
    return replace(origin, parents=admission.parents, required=admission.required)


def _with_resume_hint(admission: Admission, report: Report) -> Report:
    if report.exit_code == 0 or admission.agent is NO_AGENT:
        return report
    return replace(report, notes=(*report.notes, *admission.request.caller.redact(resume_notes(admission, report))))
