"""One confined run of the command, from building its workspace to the scan."""

import os
from contextlib import ExitStack, closing
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.agents.aftermath import without_inserts
from sandboxrun.errors import CommandNotRunnable, HostError
from sandboxrun.fs.mounts import Bind, Text
from sandboxrun.fs.spawn import closed_elsewhere
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Contact
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.confinement import calls
from sandboxrun.pipeline.confinement.connections import Connections, plan_connections
from sandboxrun.pipeline.confinement.doors import Doors
from sandboxrun.pipeline.confinement.furnish import furnish
from sandboxrun.pipeline.confinement.history import scratch_gits
from sandboxrun.pipeline.confinement.home import Home, open_home
from sandboxrun.pipeline.confinement.latecomers import Latecomers
from sandboxrun.pipeline.confinement.launch import isolated, launch
from sandboxrun.pipeline.confinement.lookout import Lookout
from sandboxrun.pipeline.confinement.tools import missing_note
from sandboxrun.pipeline.retry import FEEDBACK_FILE, Retry
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy import schema
from sandboxrun.sandbox.confined import Confined
from sandboxrun.sandbox.plan import Ending, SandboxPlan
from sandboxrun.sandbox.programs import Programs
from sandboxrun.sandbox.streams import safe_streams
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.store.report import Program
from sandboxrun.workspace.baseline import save_baseline
from sandboxrun.workspace.scan import scan
from sandboxrun.workspace.space import Workspace


class Attempt(Struct, kw_only=True):
    workspace: str | None = None
    isolation: str | None = None
    ending: Ending = Ending(0)
    change_set: ChangeSet = ChangeSet()
    findings: list[Finding] = []  # on what the command did beside changing files
    contacts: tuple[Contact, ...] = ()
    commands: tuple[Program, ...] = ()
    not_checked: list[str] = []


def attempt(grant: Grant, scene: Scene, retry: Retry | None = None) -> Attempt:
    return isolated(grant, scene, lambda scene: _attempt(grant, scene, retry))


def _attempt(grant: Grant, scene: Scene, retry: Retry | None) -> Attempt:
    result = Attempt(isolation="landlock" if scene.moves else "bwrap")
    connections = plan_connections(grant)
    with ExitStack() as last, ExitStack() as stack:
        home = stack.enter_context(open_home(grant, scene, connections, retry.feedback if retry else ""))
        if retry:
            feedback = Text(os.fsencode(retry.feedback), FEEDBACK_FILE)
            variables = home.variables | {"SANDBOXRUN_FEEDBACK": FEEDBACK_FILE}
            home = replace(home, variables=variables, mounts=(*home.mounts, feedback))
        streams = stack.enter_context(safe_streams(grant.request.streams, scene.run.scratch))
        plan = SandboxPlan(grant.request.argv, grant.cwd, connections.variables, (), streams, ports=connections.ports)
        live, terminal = scene, None
        if any(map(os.isatty, streams)):
            from sandboxrun.sandbox.terminal import Terminal

            terminal = stack.enter_context(closing(Terminal(streams)))
            plan = replace(plan, streams=terminal.streams, terminal=terminal.master)
            if os.isatty(streams[2]):
                notify = partial(terminal.between_output, scene.caller.notify)
                live = replace(scene, caller=replace(scene.caller, notify=notify))
        workspace, sandbox = launch(grant, scene, partial(_completed, plan, grant, scene, home))
        stack.callback(sandbox.close)
        os.fchmod(sandbox.view, scene.survey.top_mode)
        if retry:
            from sandboxrun.workspace.lay import lay_changes

            lay_changes(sandbox.view, retry.files, retry.changes)
        if terminal:
            terminal.start()
        _supervise(grant, live, sandbox, workspace, connections, result, last)
    result.workspace = workspace.kind
    change_set = replace(scan(workspace, scene.survey, scene.rules), touches=result.change_set.touches)
    result.change_set = without_inserts(
        grant.agent, retry.still_fresh(change_set) if retry else change_set, grant.place.repo, workspace.files
    )
    return result


def _completed(plan: SandboxPlan, grant: Grant, scene: Scene, home: Home, workspace: Workspace) -> SandboxPlan:
    binds = [Bind(workspace.view, grant.place.repo, True), *workspace.mounts, *scratch_gits(scene, workspace)]
    plan = replace(plan, overlays=workspace.overlays, heard_calls=calls.heard_calls(workspace))
    return furnish(plan, grant, scene, home, binds)


def _supervise(
    grant: Grant,
    scene: Scene,
    sandbox: Confined,
    workspace: Workspace,
    connections: Connections,
    result: Attempt,
    last: ExitStack,
) -> None:
    """Post every watch, release the command, and gather what they saw once every process is gone.

    `last` ends after the sandbox has been closed.
    """
    import sandboxrun.promotion.apply  # noqa: F401 (it loads while the sandbox is being built)

    def found(finding: Finding) -> None:
        result.findings.append(finding)
        scene.caller.notify(redacted(scene, finding))

    supervisor = Supervisor(sandbox, grant.request.interrupts)
    concealed = Latecomers(scene, workspace, sandbox.view, supervisor, found).concealed
    with ExitStack() as stack:
        lookout = stack.enter_context(
            closing(Lookout(scene, sandbox.view, supervisor.loop, concealed, grant.agent.profile.inserts))
        )
        doors = stack.enter_context(closing(Doors(connections.plan, scene, supervisor, found)))
        for port, listener in zip(connections.ports, sandbox.listen(), strict=True):
            doors.open(port, listener)
        if any(layer.settings.limits != schema.Limits() for layer in grant.policy.layers):
            from sandboxrun.pipeline.confinement.limits import Limits

            limits = Limits(grant.policy, supervisor, sandbox.pid, sandbox.plan.written_folders(), found)
            scene.notes.extend(stack.enter_context(closing(limits)).notes)
        gate = calls.command_gate(grant.policy, supervisor, found)
        programs = stack.enter_context(closing(Programs(sandbox.shims, gate)))
        if sandbox.listener:
            sandbox.listener.handlers |= calls.handlers(programs, sandbox.view, grant.place.repo)
            supervisor.at_end.append(sandbox.listener.stop)
        elif gate:
            problem = "programs cannot be controlled here: another seccomp listener is in place"
            raise HostError(problem, "run elsewhere, or take `commands` and `limits.commands` out of the policy")
        else:
            programs.gaps.add("the programs that it started: another seccomp listener is in place on this machine")
        last.enter_context(closed_elsewhere([sandbox.view, lookout.fileno()]))
        save_baseline(scene.run.baseline, workspace, scene.survey)
        try:
            result.ending = supervisor.run()
        except CommandNotRunnable as error:
            if not result.findings:  # else we denied it ourselves
                raise
            result.ending = Ending(error.exit_code)
        result.contacts = doors.close()
        touches, lost_events = lookout.finish()
    result.change_set = ChangeSet(touches=touches)
    result.commands = tuple(Program(program.argv, program.exit_code) for program in programs.started)
    result.not_checked += sorted(programs.gaps)
    if result.ending.exit_code and programs.missing and (note := missing_note(grant, programs.missing)):
        scene.notes.append(note)
    if lost_events:
        result.not_checked.append("touches that were undone: some events were lost (see fs.inotify in sysctl)")
