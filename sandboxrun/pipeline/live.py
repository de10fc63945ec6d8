"""The stages that a live run's changes go through while its command goes on."""

import copy
import os

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.admission.admit import Admission
from sandboxrun.audit.trail import deliver_to_sinks
from sandboxrun.errors import UsageError
from sandboxrun.evaluation.evaluate import Proposal, evaluate, judge_paths
from sandboxrun.live.control import ControlRequest
from sandboxrun.live.progress import standing_landings
from sandboxrun.merging.result import Merge
from sandboxrun.pipeline.apply import ApplyOptions, evaluate_and_apply, recheck_conditions
from sandboxrun.pipeline.outcome import evaluate_and_land, kept_commits
from sandboxrun.pipeline.reporting import Decision, Origin, Reporter
from sandboxrun.retries.steps import Attempt
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store.keeping import save_changes
from sandboxrun.store.kept import KeptRun, running_report
from sandboxrun.store.runs import Report, Run
from sandboxrun.workspace.repository import Repository


class LiveStages(Struct, frozen=True):
    admission: Admission
    repository: Repository
    origin: Origin

    def land_turn(self, part: Run, execution: Execution) -> Report:
        repository, reporter = self._prepare("turn", execution)
        admission = replace(self.admission, request=replace(self.admission.request, caller=repository.caller))
        has_work = execution.change_set.changes or execution.change_set.findings or os.path.isdir(part.commits)
        if not (has_work or judge_paths(repository, Proposal(execution.change_set, part.files)).findings):
            return replace(reporter, state=None).record(Decision("unchanged"))  # a turn of talk is not worth a record
        return self._delivered(evaluate_and_land(admission, repository, part, Attempt(), reporter), reporter)

    def apply(self, part: Run, execution: Execution, request: ControlRequest) -> Report:
        options = msgspec.convert(request.options, ApplyOptions)
        if options.policy or options.commits:
            raise UsageError("a live run takes neither --policy nor --commits", "leave that out, or wait for it to end")
        repository, reporter = self._prepare("apply", execution, request.cwd)
        part.save_changes(execution.change_set)
        start = part.load_start()
        kept = KeptRun(part, start, running_report(part, start), ())
        denials = recheck_conditions(repository.caller, kept, start.sources, None)[1]
        return self._delivered(evaluate_and_apply(reporter, repository, kept, options, denials), reporter)

    def preview(self, part: Run, execution: Execution) -> None:
        """Store the changes as a kept run's, with the findings that they would have now. Nothing is recorded."""
        repository, reporter = self._prepare("run", execution)
        verdict = evaluate(repository, Proposal(execution.change_set, part.files), None)
        save_changes(repository, part, Merge(execution.change_set), verdict, for_later=True)
        earlier = standing_landings(Run(part.top))
        reporter = replace(reporter, state=None, verdict=verdict, commits=kept_commits(part), earlier=earlier)
        part.save_report(replace(reporter, execution=replace(execution, ending=Ending())).record(Decision("running")))

    def _prepare(self, event: str, execution: Execution, cwd: str | None = None) -> tuple[Repository, Reporter]:
        _ = self.repository.known_secrets  # so that each copy need not read them again
        repository = copy.copy(self.repository)
        repository.caller = self.repository.caller.in_background(cwd)
        return repository, Reporter(repository.caller, self.admission.location.state, event, self.origin, execution)

    def _delivered(self, report: Report, reporter: Reporter) -> Report:
        deliver_to_sinks(reporter.caller, self.admission.location.state, self.admission.policy, report)
        return report
