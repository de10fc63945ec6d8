"""The thread that serves a live run: it shows the user's edits inside, and answers hooks and other commands."""

import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.agents.profile import Agent, without_agent_inserts
from sandboxrun.agents.turns import reply
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.refresh import GitUpdater, has_staged
from sandboxrun.git.results import collect_git_results, git_calls
from sandboxrun.judge.findings import Finding, correctable_paths, is_security_finding
from sandboxrun.linux.pausing import paused
from sandboxrun.live.attendant import Inbox
from sandboxrun.live.checkpoint import Checkpoint, Checkpointer
from sandboxrun.live.control import ControlReply, ControlRequest, receive, send
from sandboxrun.live.progress import adopt_landing, freeze_rules, prepare_landing, record_steps
from sandboxrun.live.turns import RateLimit, TurnMessages, read_signal
from sandboxrun.live.updates import ViewUpdater
from sandboxrun.promotion import landed
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.observers import Observers
from sandboxrun.sandbox.programs import Program, recorded_commands
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store.runs import Problem, Report, Run
from sandboxrun.workspace.repository import Repository

_SETTLE_SECONDS = 0.03  # an editor's save is several calls
_RETRY_SECONDS = 0.25


class Stages(Protocol):
    """What the pipeline does with a checkpoint that has been copied to `part`."""

    def land_turn(self, part: Run, execution: Execution) -> Report: ...

    def apply(self, part: Run, execution: Execution, request: ControlRequest) -> Report: ...

    def preview(self, part: Run, execution: Execution) -> None: ...


class LiveSession:
    def __init__(
        self, repository: Repository, run: Run, agent: Agent, stages: Stages, observers: Observers, inbox: Inbox
    ) -> None:
        self._repository, self._run, self._agent, self._stages = repository, run, agent, stages
        self._observers, self._inbox = observers, inbox
        self._checkpoints = Checkpointer(repository, run, observers)
        self._files = ViewUpdater(repository, run, observers)
        self._git = GitUpdater(repository, run, partial(paused, observers.sandbox.pid))
        self._messages, self._limit = TurnMessages(), RateLimit()
        self._signals_start = bool(observers.turns and agent.profile.turns and agent.profile.turns.signals_start)
        self._is_idle = self._signals_start  # the agent waits for a prompt, so it has read nothing that could go stale
        self._reported_programs = 0

    def close(self) -> None:
        self._checkpoints.close()

    def serve(self, control: socket.socket) -> None:
        inbox, turns = self._inbox, self._observers.turns
        if turns:
            freeze_rules(self._repository, self._run)  # now, so that the first turn is as quick as the others
        while not inbox.is_closed:
            wait, poller = self._limit.wait(), select.poll()
            for source in (inbox.wake, control.fileno(), *([turns.fileno()] if turns and not wait else [])):
                poller.register(source, select.POLLIN)
            timeout = wait or (_RETRY_SECONDS if inbox.has_git_changed else None)
            ready = dict(poller.poll(timeout and 1000 * timeout))
            if inbox.is_closed:
                return
            if turns and turns.fileno() in ready:
                with turns.accept()[0] as connection:
                    self._answer_hook(connection)
            elif control.fileno() in ready:
                with control.accept()[0] as connection, log.best_effort("answer a request", ConnectionError):
                    if request := receive(connection, ControlRequest):
                        send(connection, self._answer(request))
            elif self._is_idle or self._observers.workspace.overlays:
                time.sleep(_SETTLE_SECONDS)
                self._catch_up(rebase=self._is_idle)
            else:  # a copy catches up between turns
                inbox.postpone()

    def _catch_up(self, changed: Iterable[str] = (), *, rebase: bool) -> None:
        with log.best_effort("show the user's changes to the command", OSError, SandboxrunError):
            self._repository.catch_up()  # new secrets are hidden first
            self._files.update([*changed, *self._inbox.take_changes()], rebase=rebase)
            if self._inbox.has_git_changed:
                self._inbox.has_git_changed = False
                is_staged = has_staged(git_calls(each.argv for each in self._observers.programs.started))
                with Tree(f"/proc/self/fd/{self._observers.sandbox.view}") as view:
                    self._inbox.has_git_changed |= not self._git.update(view, is_staged=is_staged)

    def _answer_hook(self, connection: socket.socket) -> None:
        self._limit.take()
        signal, reply_bytes = read_signal(connection), b""
        if signal == "start":
            self._inbox.has_git_changed = True
            self._catch_up(rebase=True)
            self._is_idle = False
        elif signal == "end":
            person, agent = self._end_turn()
            reply_bytes = reply(self._agent.profile, person, agent) if person else b""
        with suppress(OSError):  # the hook has given up
            connection.sendall(reply_bytes)

    def _end_turn(self) -> tuple[str, str]:
        turns, caller = self._agent.profile.turns, self._repository.caller
        assert turns
        try:
            report = self._land(self._stages.land_turn, is_whole=True)
        except (OSError, SandboxrunError) as error:
            failure = caller.explain(error)
            report = Report(run=self._run.id, command=Program(()), error=Problem(failure.message, failure.hint))
        person, agent = self._messages.about(report)
        if report.outcome in ("refused", "held"):  # what is put back from now on refuses no later turn
            soft = correctable_paths(report.findings)
            self._observers.watcher.pardoned |= soft
            self._observers.supervisor.forget_touches(soft)
        if person and not turns.tells_person:
            caller.notify(Finding("land", "warn", person.removeprefix("sandboxrun: ")))
        self._is_idle = self._signals_start and not (agent and turns.tells_agent)
        if not self._signals_start:
            self._catch_up(rebase=True)
        return person, agent

    def _answer(self, request: ControlRequest) -> ControlReply:
        try:
            if request.action == "ping":
                return ControlReply()
            if request.action == "apply":
                is_whole = not (request.options.get("only") or request.options.get("only_allowed"))
                return ControlReply(report=self._land(partial(self._stages.apply, request=request), is_whole=is_whole))
            part = self._run.new_part("previews")
            self._stages.preview(part, self._copy_out(part, whole=request.action == "whole preview")[1])
        except (OSError, SandboxrunError) as error:
            failure = self._repository.caller.explain(error)
            return ControlReply(error=(failure.message, failure.hint, failure.exit_code))
        return ControlReply(part.folder)

    def _copy_out(self, part: Run, *, whole: bool = False) -> tuple[Checkpoint, Execution]:
        repository, observers = self._repository, self._observers
        repository.catch_up()
        checkpoint, programs = self._checkpoints.take(part, whole=whole), list(observers.programs.started)
        change_set = without_agent_inserts(self._agent, checkpoint.change_set, repository.path, part.files)
        change_set, notes = collect_git_results(repository, part, change_set, recorded_commands(programs))
        execution = Execution(
            ending=Ending(0),
            isolation=observers.isolation,
            workspace=observers.workspace.kind,
            change_set=change_set,
            programs=tuple(programs[self._reported_programs :]),
            notes=tuple(notes),
        )
        return replace(checkpoint, change_set=change_set), execution

    def _land(self, stage: Callable[[Run, Execution], Report], *, is_whole: bool) -> Report:
        """Copy the changes out and give them to a stage that may land them. Only a landing keeps its folder."""
        repository, run, observers = self._repository, self._run, self._observers
        part = run.new_part("landings")
        try:
            checkpoint, execution = self._copy_out(part)
            prepare_landing(repository, run, part, checkpoint)
            report = stage(part, execution)
        finally:
            if not (landed.load(part.folder).transaction or needs_recovery(run.repo_folder)):
                remove(part.folder)
        self._reported_programs += len(execution.programs)
        if security := [finding for finding in report.findings if is_security_finding(finding)]:
            observers.supervisor.keep(security)
        if report.outcome not in ("promoted", "unchanged"):
            return report
        self._files.adopt(checkpoint.same)
        if checkpoint.put_back:
            record_steps(repository, run, checkpoint.put_back)
            self._catch_up((step.path for step in checkpoint.put_back), rebase=False)
        if is_whole:
            observers.watcher.forget(checkpoint.change_set.touches)
        if report.outcome == "promoted":
            self._adopt(part, report, has_followed=is_whole and repository.policy.git.value == "follow")
        return report

    def _adopt(self, part: Run, report: Report, *, has_followed: bool) -> None:
        repository = self._repository
        differing = adopt_landing(repository, self._run, part, has_followed=has_followed)
        repository.earlier.created.update(creation.path for creation in report.creations)
        for change in landed.landed(part.folder):
            self._observers.order.changed_first.pop(change.path, None)
            self._files.new_folders.update([change.path] if change.after and change.kind == "dir" else ())
        saved, done = part.load_changes(), {change.path for change in landed.landed(part.folder)}
        if saved.findings or len(saved.changes) > len(done):  # after an undo, just what has landed can be applied again
            part.save_changes(
                replace(saved, changes=tuple(c for c in saved.changes if c.path in done), findings=(), touches=())
            )
        for leftover in (part.files, part.scratch):
            remove(leftover)
        os.mkdir(part.files, 0o700)
        self._inbox.has_git_changed |= bool(report.refs)
        if differing or report.refs:
            self._catch_up(differing, rebase=False)
