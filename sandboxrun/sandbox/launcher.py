"""The one launcher. It starts every confined command: a run's, a check's, a sign-in and those of `doctor`."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import CommandNotRunnable, HostError, MountGone, NoIsolation, OverlayRefused, UsageError
from sandboxrun.fs.paths import relative_to
from sandboxrun.fs.tree import remove
from sandboxrun.git.scratch import make_scratch_gits
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.remarks import NOT_RECORDED
from sandboxrun.linux.mounts import RUNTIME_FOLDER
from sandboxrun.linux.process import closed_in_background
from sandboxrun.network.ports import PortServer
from sandboxrun.repo.state import Location, RunFolder
from sandboxrun.sandbox.backends import BACKENDS, LISTENER_HINT, Backend, HostView, Sandbox
from sandboxrun.sandbox.contents import plan_sandbox
from sandboxrun.sandbox.folders import answer_workspace_calls
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.observers import Observers
from sandboxrun.sandbox.programs import EXEC_CALLS, ProgramRecorder, command_gate
from sandboxrun.sandbox.publishing import published
from sandboxrun.sandbox.streams import safe_streams
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.sandbox.toolchains.tools import empty_view
from sandboxrun.sandbox.toolchains.view import linked_packages_hint, mounts_hint
from sandboxrun.threads import thread_group
from sandboxrun.workspace.copy_ups import are_followed
from sandboxrun.workspace.host_watch import HostWatch
from sandboxrun.workspace.overlay import Workspace, make_overlay, save_baseline
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.scan import scan
from sandboxrun.workspace.snapshot import SnapshotTaker, WriteOrder, save_union_bases
from sandboxrun.workspace.states import apply_patch
from sandboxrun.workspace.touch_reporter import TouchReporter
from sandboxrun.workspace.watcher import Watcher

if TYPE_CHECKING:
    from sandboxrun.sandbox.terminal import Terminal
    from sandboxrun.workspace.warm import WarmCopy

_RETRIES = 10
_UNREADABLE_NOTE = (
    "some system calls of a process may have failed, because its memory cannot be read: "
    "if its program is executable but not readable, run `chmod u+r` on it"
)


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
    gaps: list[str] = []  # what could not be observed
    home: str = ""  # the private home on the host
    terminal: "Terminal | None" = None
    warm: "WarmCopy | None" = None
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
                workspace, sandbox = self._build(kind, stack)
                supervisor = Supervisor(sandbox, self.repository.caller, self.run, threads)
                if self.job.findings:
                    supervisor.keep(self.job.findings)
                execution, observers = self._supervise(supervisor, sandbox, workspace, after_sandbox)
            execution.failure = threads.take_failure()
        log.debug(f"the command ended with {execution.ending.exit_code}")
        changes = ChangeSet(findings=tuple(finding for finding in supervisor.findings if finding.action != "warn"))
        if observers:
            scanned = scan(self.repository, workspace, self.run, self.warm.changed if self.warm else None)
            changes = observers.completed(scanned, execution.change_set.touches)
        return replace(
            execution,
            isolation=self.backend.name,
            workspace=kind,
            home=self.home,
            warm=self.warm,
            change_set=replace(changes, gaps=(*self.gaps, *changes.gaps)),
            warnings=tuple(finding for finding in supervisor.findings if finding.action == "warn"),
            notes=tuple(self.notes),
        )

    def _build(self, kind: str, stack: ExitStack) -> tuple[Workspace, Sandbox]:
        job, repository, run, moves = self.job, self.repository, self.run, self.host.moves
        home = stack.enter_context(job.open_home(job.environ, run, moves))
        streams = stack.enter_context(safe_streams(job.streams, run.scratch))
        self.home, terminal = home.folder, None
        if any(map(os.isatty, streams)):
            from sandboxrun.sandbox.terminal import relayed_terminal

            self.terminal = terminal = stack.enter_context(relayed_terminal(streams, repository.caller))
        if kind == "overlay":
            workspace = make_overlay(repository.survey, repository.rules, run)
        else:
            from sandboxrun.workspace.copy import make_copy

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

    def _supervise(
        self, supervisor: Supervisor, sandbox: Sandbox, workspace: Workspace, after_sandbox: ExitStack
    ) -> tuple[Execution, Observers | None]:
        """Set up everything that observes the command, release it, and collect what was seen."""
        job, repository, loop = self.job, self.repository, supervisor.loop
        host = HostWatch(repository, self.run, workspace, sandbox.view, supervisor.stop)
        order, snapshot = WriteOrder(repository.survey, self.run), SnapshotTaker(repository, self.run)
        host.on_changes += [order.note] if workspace.overlays and not job.is_throwaway else []
        host.start(loop, then=None if job.is_throwaway else snapshot.start, always=bool(job.turn_port))
        with closing(host), ExitStack() as stack:
            watcher = server = observers = None
            if not job.is_throwaway:
                is_followed = workspace.overlays and are_followed(repository.survey, repository.rules)
                upper = workspace.files if is_followed and sandbox.listener else None
                watcher = Watcher(sandbox.view, repository.survey, repository.rules, host.masked, upper)
                stack.enter_context(closing(watcher))
                watcher.pardoned.update(job.pardoned)
                TouchReporter(repository, watcher, loop, job.unreported_names, supervisor.remember)
            slow_to_close = (sandbox.view, sandbox.picked, host.fileno(), watcher.fileno() if watcher else None)
            after_sandbox.enter_context(closed_in_background([fd for fd in slow_to_close if fd]))
            listeners = list(sandbox.listen())
            turns = listeners.pop() if job.turn_port else None
            if job.network:
                server = PortServer(job.network, repository, loop, supervisor.report, supervisor.stop)
                stack.enter_context(closing(server)).serve(listeners)
            if job.network and job.publish is not None:
                stack.enter_context(published(job.publish, sandbox, supervisor, job.network.guard.lockdown))
            self._enforce_limits(supervisor, sandbox, stack)
            programs = stack.enter_context(closing(self._intercept_calls(supervisor, sandbox, workspace, watcher)))
            save_baseline(self.run, workspace, repository.survey)
            if watcher:
                observers = Observers(
                    isolation=self.backend.name,
                    workspace=workspace,
                    sandbox=sandbox,
                    supervisor=supervisor,
                    watcher=watcher,
                    host=host,
                    order=order,
                    programs=programs,
                    union=self.union,
                    turns=turns,
                )
            snapshot.wait()  # in a large repository it starts later, and the command does not wait
            with job.attend(observers) if job.attend and observers else nullcontext():
                try:
                    ending = supervisor.run(self.terminal)
                except CommandNotRunnable as error:
                    error.hint = self._mounts_hint([*programs.missing, job.program]) or error.hint
                    raise
            repository.catch_up()
            contacts = server.close() if server else ()
            change_set = ChangeSet(touches=watcher.collect() if watcher else ())
        self.gaps += sorted(programs.gaps)
        if sandbox.listener and sandbox.listener.has_met_unreadable:
            self.notes.append(_UNREADABLE_NOTE)
        if ending.exit_code and programs.missing:
            self.notes += filter(None, [self._mounts_hint(programs.missing)])
        self.notes += filter(None, [self._linked_packages_hint(sandbox)])
        execution = Execution(ending=ending, change_set=change_set, programs=tuple(programs.started), contacts=contacts)
        return replace(execution, usage=server.usage) if server else execution, observers

    def _mounts_hint(self, failed: Iterable[str]) -> str | None:
        return mounts_hint(empty_view(self.job, self.repository.path, self.run), failed)

    def _linked_packages_hint(self, sandbox: Sandbox) -> str | None:
        repo, survey = self.repository.path, self.repository.survey
        if self.job.is_throwaway or not os.path.islink(f"{repo}/node_modules") or survey.is_hidden("node_modules"):
            return None
        return linked_packages_hint(empty_view(self.job, repo, self.run), sandbox.plan.mounts)

    def _enforce_limits(self, supervisor: Supervisor, sandbox: Sandbox, stack: ExitStack) -> None:
        policy = self.repository.policy
        limits = policy.limits
        if self.job.timeout is not None:
            supervisor.loop.after(self.job.timeout, supervisor.stop)
        if limits.timeout or limits.memory or limits.processes or limits.disk:
            from sandboxrun.sandbox.limits import enforce_limits

            self.notes += enforce_limits(policy, supervisor, sandbox, stack)

    def _intercept_calls(
        self, supervisor: Supervisor, sandbox: Sandbox, workspace: Workspace, watcher: Watcher | None
    ) -> ProgramRecorder:
        gate = None if self.job.is_check else command_gate(self.repository.policy, supervisor)
        programs = ProgramRecorder(sandbox.shims, gate)
        self.gaps += [] if self.repository.policy.audit.programs.value else [NOT_RECORDED]
        if sandbox.listener:
            answer_workspace_calls(sandbox.listener, self.repository, workspace, sandbox.view, watcher)
            sandbox.listener.handlers |= dict.fromkeys(EXEC_CALLS, programs.on_exec)
            supervisor.at_end.append(sandbox.listener.stop)
        elif gate:
            problem = "programs cannot be controlled here: another seccomp listener is in place"
            raise HostError(problem, f"take `commands` and `limits.commands` out of the policy, or {LISTENER_HINT}")
        elif sandbox.plan.intercepted_calls:
            self.gaps.append("the programs that it started: another seccomp listener is in place on this machine")
        return programs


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
