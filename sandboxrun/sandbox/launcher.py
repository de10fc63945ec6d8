"""The one launcher. It starts every confined command: a run's, a check's, a sign-in and those of `doctor`."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

import os
from contextlib import ExitStack, closing

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import HostError, MountGone, NoIsolation, OverlayRefused, UsageError
from sandboxrun.fs.paths import relative_to
from sandboxrun.fs.tree import remove
from sandboxrun.git.scratch import make_scratch_gits
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.linux.mounts import RUNTIME_FOLDER
from sandboxrun.repo.state import Location, RunFolder
from sandboxrun.sandbox.backends import BACKENDS, Backend, HostView, Sandbox
from sandboxrun.sandbox.contents import plan_sandbox
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.streams import safe_streams
from sandboxrun.sandbox.supervision import Supervision
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.threads import thread_group
from sandboxrun.workspace.overlay import Workspace, make_overlay
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.scan import scan
from sandboxrun.workspace.snapshot import SnapshotTaker, save_union_bases
from sandboxrun.workspace.states import apply_patch
lazy from sandboxrun.sandbox.terminal import Terminal, relayed_terminal
lazy from sandboxrun.workspace.copy import make_copy
lazy from sandboxrun.workspace.warm import WarmCopy

_RETRIES = 10


def launch(job: Job, repository: Repository, run: RunFolder) -> Execution:
    """Run the job under the first back end that works here, and return once all its processes are gone."""
    if repository.survey.is_hidden(relative_to(job.cwd, repository.path)):
        raise UsageError(f"{job.cwd} is hidden from the command", "start from another folder")
    problems: dict[Backend, NoIsolation] = {}
    for backend in job.choice.backends(repository.policy):
        why = "".join(f", since {one.title} cannot work here ({problem.cause})" for one, problem in problems.items())
        notes = [] if backend is BACKENDS[0] else [f"isolated by {backend.title}{why}: {backend.note}"]
        try:
            return _launch_under(backend, job, repository, run, notes)
        except NoIsolation as problem:
            log.debug(f"{backend.title} cannot work here: {problem.cause}")
            problems[backend] = problem
            _clear_run_folder(run)
    causes = list(problems.values())
    hints = (each.hint for each in causes if not any(f"--isolation {failed.name}" in each.hint for failed in problems))
    raise NoIsolation("; and ".join(problem.cause for problem in causes), next(hints, causes[-1].hint))


class _Attempt(Struct):
    """One attempt to run a job, with one back end and one kind of workspace."""

    backend: Backend
    host: HostView
    job: Job
    repository: Repository
    run: RunFolder
    notes: list[str]
    home: str = ""  # the private home on the host
    terminal: Terminal | None = None
    warm: WarmCopy | None = None
    union: set[str] = set()  # the files whose bases were saved as the command found them

    def execute(self, kind: str) -> Execution:
        notes = list(self.notes)
        for _ in range(_RETRIES):
            with log.best_effort("build the sandbox", MountGone):
                return self._execute_once(kind)
            self.notes = list(notes)
            _clear_run_folder(self.run)
        return self._execute_once(kind)

    def _execute_once(self, kind: str) -> Execution:
        log.debug(f"starting {self.job.program} under {self.backend.title}, in the {kind} workspace")
        with thread_group() as threads:
            with ExitStack() as after_sandbox, ExitStack() as stack:
                snapshot = None if self.job.is_throwaway else SnapshotTaker(self.repository, self.run)
                if snapshot and self.repository.survey.is_small:  # git then works while we build the sandbox
                    snapshot.start()
                    stack.callback(snapshot.wait)
                workspace, sandbox = self._build(kind, stack)
                supervisor = Supervisor(sandbox, self.repository.caller, self.run, threads)
                if self.job.findings:
                    supervisor.keep(self.job.findings)
                supervision = Supervision(
                    job=self.job,
                    repository=self.repository,
                    run=self.run,
                    isolation=self.backend.name,
                    workspace=workspace,
                    sandbox=sandbox,
                    supervisor=supervisor,
                    snapshot=snapshot,
                    union=self.union,
                )
                execution = supervision.run_command(self.terminal, after_sandbox)
            execution.failure = threads.take_failure()
        log.debug(f"the command ended with {execution.ending.exit_code}")
        changes = ChangeSet(findings=tuple(finding for finding in supervisor.findings if finding.action != "warn"))
        if observers := supervision.observers:
            scanned = scan(self.repository, workspace, self.run, self.warm.changed if self.warm else None)
            changes = observers.completed(scanned, execution.change_set.touches)
        return replace(
            execution,
            isolation=self.backend.name,
            workspace=kind,
            home=self.home,
            warm=self.warm,
            change_set=replace(changes, gaps=(*supervision.gaps, *changes.gaps)),
            warnings=tuple(finding for finding in supervisor.findings if finding.action == "warn"),
            notes=(*self.notes, *supervision.notes),
        )

    def _build(self, kind: str, stack: ExitStack) -> tuple[Workspace, Sandbox]:
        job, repository, run, moves = self.job, self.repository, self.run, self.host.moves
        home = stack.enter_context(job.open_home(job.environ, run, moves))
        streams = stack.enter_context(safe_streams(job.streams, run.scratch))
        self.home, terminal = home.folder, None
        if any(map(os.isatty, streams)):
            self.terminal = terminal = stack.enter_context(relayed_terminal(streams, repository.caller))
        if kind == "overlay":
            workspace = make_overlay(repository.survey, repository.rules, run)
        else:
            workspace, self.warm = make_copy(repository, run, moves, may_reuse=not job.is_throwaway)
        git_mounts, git_notes = ([], []) if job.is_check else make_scratch_gits(repository, run, moves)
        if job.prepare_git:
            job.prepare_git()
        self.notes += (*home.notes, *git_notes)
        plan = replace(plan_sandbox(job, repository, run, home, workspace, git_mounts), streams=streams)
        if terminal:
            plan = replace(plan, streams=terminal.streams, terminal=terminal.master)
        sandbox = stack.enter_context(closing(self.backend.load()(plan, self.host, workspace.view)))
        if workspace.overlays and not sandbox.listener and job.choice.workspace == "auto":
            raise OverlayRefused("another seccomp listener is in place, so folders could not be renamed in an overlay")
        os.fchmod(sandbox.view, repository.survey.top_mode)
        if not job.is_throwaway:
            self.union = save_union_bases(repository, run, sandbox.view)
        for patch in job.patches:
            apply_patch(sandbox.view, patch)
        if terminal:
            terminal.start()
        return workspace, sandbox


def _launch_under(backend: Backend, job: Job, repository: Repository, run: RunFolder, notes: list[str]) -> Execution:
    """Run the job under one back end, on an overlay if one can be mounted and otherwise on a copy."""
    moves = {} if backend.has_mounts else {repository.path: run.files, RUNTIME_FOLDER: f"{run.scratch}/own"}
    host = HostView(job.environ, Location(repository.path, run.state), moves)
    sandbox_class = backend.load()
    has_overlay = "overlay" in backend.workspaces and job.choice.workspace != "copy"
    if problem := sandbox_class.find_problem(host, has_overlay=has_overlay):
        raise problem
    if has_overlay:
        try:
            return _Attempt(backend, host, job, repository, run, list(notes)).execute("overlay")
        except OverlayRefused as refusal:
            if problem := sandbox_class.find_problem(host, has_overlay=False):
                raise problem from None
            if job.choice.workspace == "overlay":
                raise HostError(refusal.message, "use --workspace copy") from None
            notes.append(f"worked on a copy: {refusal.message}")
            _clear_run_folder(run)
    return _Attempt(backend, host, job, repository, run, notes).execute("copy")


def _clear_run_folder(run: RunFolder) -> None:
    for path in (run.files, *(f"{run.scratch}/{name}" for name in os.listdir(run.scratch))):
        if path != run.listing:
            remove(path)
