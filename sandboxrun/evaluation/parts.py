"""Evaluating the part of a kept run that a person has chosen."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from sandboxrun.checks.command import CheckSandbox
from sandboxrun.errors import HostError, UsageError
from sandboxrun.evaluation.evaluate import Proposal, evaluate, judge_paths
from sandboxrun.fs.paths import is_within
from sandboxrun.judge.changes import Change, ChangeSet, changes_under, changes_without, sparing_hidden
from sandboxrun.judge.findings import refused_paths
from sandboxrun.judge.verdict import Verdict
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository


def evaluate_part(
    repository: Repository, run: Run, waiting: ChangeSet, sandbox: CheckSandbox, only: Sequence[str], only_allowed: bool
) -> Verdict:
    """Judge the waiting changes: those at the paths in `only`, or with `only_allowed` the largest part that passes."""
    change_set, fetched = sparing_hidden(waiting, repository.survey.private), frozenset[str]()
    # Where the scan gave up, no change is listed, so the folders above such a path are incomplete.
    unscanned = {f.path: f for f in change_set.findings if f.rule == "builtin.limit" and f.path}
    if only:
        tops = {_named(repository, run, change_set.changes, path) for path in only}
        discarded = judge_paths(repository, Proposal(change_set, run.files)).discarded
        fetched = frozenset(change.path for change in discarded if change.path in tops)
        change_set = _reduced(change_set, changes_under(change_set.changes, tops))
        incomplete = (finding for path, finding in unscanned.items() if any(is_within(path, top) for top in tops))
        change_set = replace(change_set, findings=(*change_set.findings, *incomplete))
    elif only_allowed:
        change_set = _reduced(change_set, changes_without(change_set.changes, unscanned))
    while True:
        verdict = evaluate(repository, Proposal(change_set, run.files, fetched=fetched), sandbox)
        _check_digests(run, change_set.changes, verdict.changes)
        refused = refused_paths(verdict.findings) if only_allowed else ()
        rest = changes_without(change_set.changes, refused) if refused else change_set.changes
        if len(rest) == len(change_set.changes):
            return verdict
        change_set = _reduced(change_set, rest)


def _reduced(change_set: ChangeSet, changes: tuple[Change, ...]) -> ChangeSet:
    """A part is judged for what it holds, not for what else the run did."""
    paths = {change.path for change in changes}
    return ChangeSet(changes, (), tuple(finding for finding in change_set.findings if finding.path in paths))


def _named(repository: Repository, run: Run, changes: Sequence[Change], path: str) -> str:
    """From the current folder, or from the top as the summary prints it."""
    repo = repository.path
    for base in (os.path.realpath(repository.caller.cwd), repo):
        whole = os.path.normpath(os.path.join(base, path))
        top = whole[len(repo) + 1 :]
        if is_within(whole, repo) and any(is_within(change.path, top) for change in changes):
            return top
    raise UsageError(f"run {run.id} has nothing waiting at {path}", f"see `sandboxrun show {run.id}`")


def _check_digests(run: Run, saved: Sequence[Change], fresh: Sequence[Change]) -> None:
    """What a person reviewed is what lands."""
    digests = {change.path: change.after.content for change in saved if change.after}
    for change in fresh:
        if change.after and digests[change.path] not in ("", change.after.content):
            raise HostError(f"{change.path} was altered in {run.files} after the run", "run the command again")
