"""Finding the work of a run during which sandboxrun was killed."""

from msgspec.structs import replace

from sandboxrun.caller import Caller
from sandboxrun.evaluation.evaluate import Proposal, evaluate, judge_paths
from sandboxrun.git.results import collect_git_results
from sandboxrun.judge.verdict import Verdict
from sandboxrun.live.progress import restore_progress
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.merging.result import Merge
from sandboxrun.policy.load import parse_policy
from sandboxrun.promotion.landed import landed
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.outside import keep_outside_work
from sandboxrun.sandbox.supervisor import load_observed
from sandboxrun.store.keeping import prune_workspace, save_changes
from sandboxrun.store.runs import Run, Start
from sandboxrun.workspace.overlay import load_baseline
from sandboxrun.workspace.repository import Repository, compile_rules, open_repository
from sandboxrun.workspace.scan import scan
from sandboxrun.workspace.snapshot import with_write_order


def salvage_work(caller: Caller, run: Run, start: Start) -> tuple[Repository, Execution, Verdict]:
    """Scan the run's workspace, unless that was done before the kill, and store its changes as a kept run's."""
    rules, notes = compile_rules(parse_policy(start.sources), start.repo, start.agent_litter), list[str]()
    if run.has_changes() or not run.has_begun():
        change_set, repository = run.load_changes(), open_repository(caller, start.repo, rules, run)
        verdict = judge_paths(repository, Proposal(change_set, run.files))  # its files may have landed already
    else:
        workspace, survey = load_baseline(run, start.repo)
        repository, observed = Repository(caller, rules, survey), load_observed(run)
        restore_progress(repository, run)
        restore_unmerged(run)
        change_set = with_write_order(
            scan(repository, workspace, run), None if workspace.overlays else {}, survey.synced.ctimes
        )
        change_set, notes = collect_git_results(repository, run, change_set, None)
        notes += keep_outside_work(repository, run, run.home)
        findings, gap = (*change_set.findings, *observed.findings), "touches that were undone just before the end"
        change_set = replace(change_set, touches=observed.touches, findings=findings, gaps=(gap,))
        verdict = evaluate(repository, Proposal(change_set, run.files), None)
        save_changes(repository, run, Merge(change_set), verdict, for_later=True)
    prune_workspace(run, () if landed(run.folder) and not verdict.discarded else verdict.changes + verdict.discarded)
    return repository, Execution(change_set=change_set, notes=tuple(notes)), verdict
