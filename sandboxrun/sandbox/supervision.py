"""Setting up all that observes a command in its sandbox, releasing it, and collecting what was seen."""

import os
import socket
from collections.abc import Set
from contextlib import ExitStack, closing, nullcontext

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import CommandNotRunnable, HostError
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.remarks import NOT_RECORDED
from sandboxrun.linux.process import closed_in_background
from sandboxrun.network.ports import PortServer
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.backends import LISTENER_HINT, Sandbox
from sandboxrun.sandbox.folders import answer_workspace_calls
from sandboxrun.sandbox.job import Execution, Job
from sandboxrun.sandbox.observers import Observers
from sandboxrun.sandbox.programs import EXEC_CALLS, ProgramRecorder, command_gate
from sandboxrun.sandbox.publishing import published
from sandboxrun.sandbox.supervisor import Ending, Supervisor
from sandboxrun.sandbox.toolchains.tools import empty_view
from sandboxrun.sandbox.toolchains.view import VisibleTools, linked_packages_hint, mounts_hint
from sandboxrun.workspace.copy_ups import are_followed
from sandboxrun.workspace.host_watch import HostWatch
from sandboxrun.workspace.overlay import Workspace, save_baseline
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.snapshot import SnapshotTaker, WriteOrder
from sandboxrun.workspace.touch_reporter import TouchReporter
from sandboxrun.workspace.watcher import Watcher
lazy from sandboxrun.sandbox.limits import enforce_limits
lazy from sandboxrun.sandbox.terminal import Terminal

_UNREADABLE_NOTE = (
    "some system calls of a process may have failed, because its memory cannot be read: "
    "if its program is executable but not readable, run `chmod u+r` on it"
)


class Supervision(Struct, kw_only=True):
    job: Job
    repository: Repository
    run: RunFolder
    isolation: str
    workspace: Workspace
    sandbox: Sandbox
    supervisor: Supervisor
    snapshot: SnapshotTaker | None  # a throwaway job has none
    union: Set[str]  # the files whose bases were saved as the command found them
    notes: list[str] = []
    gaps: list[str] = []  # what could not be observed
    observers: Observers | None = None  # are known once the command has run, unless the job is a throwaway

    def run_command(self, terminal: Terminal | None, after_sandbox: ExitStack) -> Execution:
        """Run the command, and return how it went once all of its processes are gone.

        This adds clean-ups to `after_sandbox`, which the caller must close after it has closed the sandbox.
        """
        job, sandbox, supervisor = self.job, self.sandbox, self.supervisor
        host = HostWatch(self.repository, self.run, self.workspace, sandbox.view, supervisor.stop)
        order = WriteOrder(self.repository.survey, self.run)
        host.on_changes += [order.note] if self.workspace.overlays and not job.is_throwaway else []
        with closing(host), ExitStack() as stack:
            host.start(supervisor.loop, then=self.snapshot.start if self.snapshot else None, always=bool(job.turn_port))
            watcher = None if job.is_throwaway else self._watch_writes(host, stack)
            slow_to_close = (sandbox.view, sandbox.picked, host.fileno(), watcher.fileno() if watcher else None)
            after_sandbox.enter_context(closed_in_background([fd for fd in slow_to_close if fd]))
            listeners = list(sandbox.listen())
            turns = listeners.pop() if job.turn_port else None
            server = self._serve_network(listeners, stack)
            self._enforce_limits(stack)
            programs = stack.enter_context(closing(self._intercept_calls(host, watcher)))
            save_baseline(self.run, self.workspace, self.repository.survey)
            if watcher:
                self.observers = Observers(
                    isolation=self.isolation,
                    workspace=self.workspace,
                    sandbox=sandbox,
                    supervisor=supervisor,
                    watcher=watcher,
                    host=host,
                    order=order,
                    programs=programs,
                    union=self.union,
                    turns=turns,
                )
            if self.snapshot:
                self.snapshot.wait()  # in a large repository it starts later, and the command does not wait
            ending = self._release(terminal, programs)
            self.repository.catch_up()
            contacts = server.close() if server else ()
            change_set = ChangeSet(touches=watcher.collect() if watcher else ())
        self._explain(ending, programs)
        execution = Execution(ending=ending, change_set=change_set, programs=tuple(programs.started), contacts=contacts)
        return replace(execution, usage=server.usage) if server else execution

    def _watch_writes(self, host: HostWatch, stack: ExitStack) -> Watcher:
        survey, rules, job = self.repository.survey, self.repository.rules, self.job
        is_followed = self.sandbox.listener and are_followed(self.repository, self.workspace)
        watcher = Watcher(self.sandbox.view, survey, rules, host.masked, self.workspace.files if is_followed else None)
        stack.enter_context(closing(watcher)).pardoned.update(job.pardoned)
        TouchReporter(self.repository, watcher, self.supervisor.loop, job.unreported_names, self.supervisor.remember)
        return watcher

    def _serve_network(self, listeners: list[socket.socket], stack: ExitStack) -> PortServer | None:
        network, supervisor = self.job.network, self.supervisor
        if not network:
            return None
        server = PortServer(network, self.repository, supervisor.loop, supervisor.report, supervisor.stop)
        stack.enter_context(closing(server)).serve(listeners)
        if self.job.publish is not None:
            stack.enter_context(published(self.job.publish, self.sandbox, supervisor, network.guard.lockdown))
        return server

    def _enforce_limits(self, stack: ExitStack) -> None:
        limits = self.repository.policy.limits
        if self.job.timeout is not None:
            self.supervisor.loop.after(self.job.timeout, self.supervisor.stop)
        if limits.timeout or limits.memory or limits.processes or limits.disk:
            self.notes += enforce_limits(self.repository.policy, self.supervisor, self.sandbox, stack)

    def _intercept_calls(self, host: HostWatch, watcher: Watcher | None) -> ProgramRecorder:
        policy, sandbox = self.repository.policy, self.sandbox
        gate = None if self.job.is_check else command_gate(policy, self.supervisor)
        programs = ProgramRecorder(sandbox.shims, gate)
        if sandbox.listener:
            answer_workspace_calls(sandbox.listener, self.repository, self.workspace, sandbox.view, host, watcher)
            sandbox.listener.handlers |= dict.fromkeys(EXEC_CALLS, programs.on_exec)
            self.supervisor.at_end.append(sandbox.listener.stop)
        elif gate:
            problem = "programs cannot be controlled here: another seccomp listener is in place"
            raise HostError(problem, f"take `commands` and `limits.commands` out of the policy, or {LISTENER_HINT}")
        if not policy.audit.programs.value:
            self.gaps.append(NOT_RECORDED)
        elif not sandbox.listener:
            self.gaps.append("the programs that it started: another seccomp listener is in place on this machine")
        return programs

    def _release(self, terminal: Terminal | None, programs: ProgramRecorder) -> Ending:
        job = self.job
        with job.attend(self.observers) if job.attend and self.observers else nullcontext():
            try:
                return self.supervisor.run(terminal)
            except CommandNotRunnable as error:
                error.hint = mounts_hint(self._empty_view(), [*programs.missing, job.program]) or error.hint
                raise

    def _explain(self, ending: Ending, programs: ProgramRecorder) -> None:
        """Add what could not be observed, and notes on what the command may have lacked."""
        self.gaps += sorted(programs.gaps)
        if self.sandbox.listener and self.sandbox.listener.has_met_unreadable:
            self.notes.append(_UNREADABLE_NOTE)
        if ending.exit_code and programs.missing:
            self.notes += filter(None, [mounts_hint(self._empty_view(), programs.missing)])
        is_linked = os.path.islink(f"{self.repository.path}/node_modules")
        if is_linked and not (self.job.is_throwaway or self.repository.survey.is_hidden("node_modules")):
            self.notes += filter(None, [linked_packages_hint(self._empty_view(), self.sandbox.plan.mounts)])

    def _empty_view(self) -> VisibleTools:
        return empty_view(self.job, self.repository.path, self.run)
