"""The records of a run: how it started, and the report on how it ended."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.durable import Barrier, locked, sync_folder
from sandboxrun.fs.host import names_in
from sandboxrun.fs.tree import Tree
from sandboxrun.git.refs import RefUpdate
from sandboxrun.judge.changes import Change, ChangeSet, Creation, Kind, NewCommit, Op
from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Usage
from sandboxrun.policy.load import Source
from sandboxrun.repo.state import RunFolder, new_id, repository_folders
from sandboxrun.sandbox.backends import SandboxChoice
from sandboxrun.sandbox.programs import Program

Outcome = Literal[
    "promoted", "unchanged", "failed", "refused", "held", "conflict", "denied", "stopped", "error", "undone", "running"
]
EXIT_CODES: dict[Outcome, int] = {
    "promoted": 0,
    "unchanged": 0,
    "refused": 120,
    "held": 121,
    "conflict": 122,
    "denied": 123,
    "stopped": 124,
    "error": 125,
    "undone": 0,  # only `undo` reports this
    "running": 0,  # and only `show` this
}


class ChangedPath(Struct, frozen=True, gc=False):
    path: str
    op: Op
    kind: Kind


class Problem(Struct, frozen=True):
    message: str
    hint: str


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    run: str | None = None
    outcome: Outcome = "error"
    exit_code: int = 125
    command: Program
    repo: str | None = None
    policy: str | None = None
    policy_hash: str | None = None
    grants: tuple[str, ...] = ()  # what the user added to the default policy
    uid: int | None = None
    user: str | None = None
    labels: dict[str, str] = {}
    task: str | None = None
    parents: tuple[str, ...] = ()  # the nearest first
    required: dict[str, str] = {}  # each file that `requires` froze, with its SHA-256
    attempt: int = 1
    git: str | None = None  # what the policy does with commits
    step: str = "finish"  # what the policy's retry steps do next
    isolation: str | None = None
    workspace: str | None = None
    changes: tuple[ChangedPath, ...] = ()
    landings: int = 0  # how often the run landed while it was still going
    landed: tuple[ChangedPath, ...] = ()  # what those landings changed; `changes` has the rest
    digest: str | None = None  # of the changes, with their content
    merged: tuple[str, ...] = ()  # the files that hold edits of both the run and the user
    marked: tuple[str, ...] = ()  # those of them that have conflict markers
    creations: tuple[Creation, ...] = ()
    touched: tuple[str, ...] = ()  # paths that the command changed and then changed back
    discarded: tuple[str, ...] = ()
    left_behind: dict[str, bool] = {}  # those that are not caches, each with whether `apply --only` may land it
    commits: tuple[NewCommit, ...] = ()
    refs: tuple[RefUpdate, ...] = ()  # the branches and tags that were made or moved, and HEAD
    findings: tuple[Finding, ...] = ()
    commands: tuple[Program, ...] = ()
    network: tuple[dict[str, Any], ...] = ()
    usage: Usage = Usage()  # the tokens of its model
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: Problem | None = None


class Start(Struct, frozen=True):
    """How a run started, with all that is needed to judge it again."""

    repo: str
    argv: tuple[str, ...]
    sources: tuple[Source, ...]
    agent_litter: tuple[str, ...] = field(name="droppings")
    parents: tuple[str, ...] = ()
    user: str | None = None
    env_file: str | None = None  # its path; its values are never stored
    choice: SandboxChoice = SandboxChoice()
    identity: str = ""  # of the repository's folder, by which it is recognised after a move


class Run(RunFolder):
    """The records that a run keeps in its folder."""

    @property
    def started(self) -> float:
        return int(os.path.basename(self.folder).partition("-")[0]) / 1e9

    def landings(self) -> list[Run]:
        """List the folders of what the run landed while it was still going, the oldest first."""
        return [Run(f"{self.folder}/landings/{name}") for name in sorted(names_in(f"{self.folder}/landings"))]

    def new_part(self, kind: Literal["landings", "previews"]) -> Run:
        """Make a folder for a copy of a live run's changes."""
        is_first = not os.path.isdir(f"{self.folder}/{kind}")
        latest = max(names_in(f"{self.folder}/{kind}"), default="0").partition("-")[0]
        part = Run(f"{self.folder}/{kind}/{max(time.time_ns(), int(latest) + 1):020}-{self.id}")
        for folder in (part.files, part.scratch):
            os.makedirs(folder, 0o700)
        for folder in (self.folder, os.path.dirname(self.folder)) if is_first else ():
            sync_folder(folder)
        return part

    def is_live(self) -> bool:
        try:
            with locked(self.folder, wait=False):
                return False
        except BlockingIOError:
            return True

    def has_report(self) -> bool:
        return os.path.exists(f"{self.folder}/report.json")

    def has_changes(self) -> bool:
        return os.path.exists(f"{self.folder}/changes.json")

    def load_start(self) -> Start:
        return stored.load(f"{self.top}/start.json", Start)

    def load_report(self) -> Report:
        return stored.load(f"{self.folder}/report.json", Report)

    def load_changes(self) -> ChangeSet:
        return stored.load(f"{self.folder}/changes.json", ChangeSet) if self.has_changes() else ChangeSet()

    def save_start(self, start: Start, *, sync: bool = False) -> None:
        stored.save(f"{self.folder}/start.json", start, sync=sync)

    def save_report(self, report: Report) -> None:
        has_work = bool(report.changes or report.discarded or report.commits or report.refs or report.landings)
        stored.save(f"{self.folder}/report.json", report, sync=has_work)

    def save_changes(self, change_set: ChangeSet) -> None:
        """Store the changes durably, so that the run can be applied even after a power loss."""
        stored.save(f"{self.folder}/changes.json", change_set)
        with Tree(self.top) as folder, Barrier() as barrier:
            barrier.file(folder, "start.json")
        sync_folder(os.path.dirname(self.folder))


def changed_paths(changes: Iterable[Change]) -> tuple[ChangedPath, ...]:
    return tuple(ChangedPath(c.path, c.op, c.kind) for c in changes if c.before or c.after)


def combine_reports(reports: Sequence[Report]) -> Report:
    """Combine the reports on several landings of one run. If the last has failed, it is the one that matters."""
    done = [report for report in reports if report.outcome in ("promoted", "undone")]
    if reports[-1].exit_code or len(reports) == 1 or not done:
        return reports[-1]
    latest_first = done if done[-1].outcome == "undone" else done[::-1]
    changes = {change.path: change for report in latest_first for change in report.changes}
    return replace(done[-1], changes=tuple(changes.values()), refs=tuple(ref for report in done for ref in report.refs))


def with_outcome(report: Report, outcome: Outcome) -> Report:
    return replace(report, outcome=outcome, exit_code=EXIT_CODES.get(outcome, report.command.exit_code or 1))


@contextmanager
def create_run(repo_folder: str) -> Iterator[Run]:
    """Make a run's folder and lock it. The run counts as live until the block ends."""
    run = Run(f"{repo_folder}/runs/{time.time_ns():020}-{new_id()}")
    os.makedirs(run.folder, 0o700)
    with locked(run.folder):
        yield run


def list_runs(state: str, repo_folder: str | None) -> list[Run]:
    """List the runs of one repository, or with None of all repositories, oldest first."""
    repos = [repo_folder] if repo_folder else repository_folders(state)
    folders = [f"{repo}/runs" for repo in repos]
    named = ((name, folder) for folder in filter(os.path.isdir, folders) for name in os.listdir(folder))
    return [Run(f"{folder}/{name}") for name, folder in sorted(named) if name.partition("-")[0].isdecimal()]


def find_run(state: str, repo_folder: str, reference: str) -> Run:
    """Find this repository's `last` run, or a run by the start of its id, first here and then everywhere."""
    runs = list_runs(state, repo_folder)
    if reference == "last":
        found = runs[-1:]
    else:
        found = [run for run in runs if run.id.startswith(reference)]
        found = found or [run for run in list_runs(state, None) if run.id.startswith(reference)]
    if not found or not reference:
        problem = "this repository has no runs" if reference == "last" else f"there is no run {reference}"
        raise UsageError(problem, "`sandboxrun runs --all` lists them")
    if len(found) > 1:
        raise UsageError(f"{len(found)} runs start with {reference}", "give more of the id")
    return found[0]
