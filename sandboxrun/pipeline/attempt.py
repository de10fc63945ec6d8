"""One confined run of the command, from building its workspace to the scan."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import HostError, UsageError
from sandboxrun.fs.mounts import Bind
from sandboxrun.fs.programs import trusted_program
from sandboxrun.fs.tree import remove
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Contact
from sandboxrun.pipeline.admit import Grant
from sandboxrun.pipeline.connections import Doors, plan_connections
from sandboxrun.pipeline.furnish import furnish
from sandboxrun.pipeline.history import scratch_gits
from sandboxrun.pipeline.home import Home, open_home
from sandboxrun.pipeline.request import counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.schema import Limits as NoLimits
from sandboxrun.sandbox.bwrap import OverlayRefused, Sandbox, diagnose
from sandboxrun.sandbox.plan import Ending, SandboxPlan
from sandboxrun.sandbox.streams import safe_streams
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.store.report import Program
from sandboxrun.workspace.baseline import save_baseline
from sandboxrun.workspace.overlay import make_overlay
from sandboxrun.workspace.scan import scan
from sandboxrun.workspace.space import Workspace


class Attempt(Struct, kw_only=True):
    workspace: str = ""
    isolation: str = "bwrap"
    ending: Ending = Ending(0)
    change_set: ChangeSet = ChangeSet()
    findings: list[Finding] = []  # on what the command did beside changing files
    contacts: tuple[Contact, ...] = ()
    commands: tuple[Program, ...] = ()
    not_checked: list[str] = []


def attempt(grant: Grant, scene: Scene) -> Attempt:
    result = Attempt()
    connections = plan_connections(grant)

    def found(finding: Finding) -> None:
        result.findings.append(finding)
        scene.caller.notify(finding)

    with ExitStack() as stack:
        home = stack.enter_context(open_home(grant, scene, connections))
        streams = stack.enter_context(safe_streams(grant.request.streams, scene.run.scratch))
        plan = SandboxPlan(grant.request.argv, grant.cwd, connections.variables, (), streams, ports=connections.ports)
        workspace, sandbox = _start(grant, scene, lambda space: _with_workspace(plan, grant, scene, home, space))
        stack.callback(sandbox.close)

        from sandboxrun.pipeline.lookout import Lookout  # loads while bubblewrap builds the sandbox

        supervisor = Supervisor(sandbox, grant.request.interrupts)
        lookout = stack.enter_context(closing(Lookout(scene, sandbox.view, supervisor.loop)))
        doors = stack.enter_context(closing(Doors(connections.plan, found)))
        for listener in sandbox.listen():
            doors.open(supervisor.loop, listener)
        save_baseline(scene.run.baseline, workspace, scene.survey)
        if any(layer.settings.limits != NoLimits() for layer in grant.policy.layers):
            from sandboxrun.pipeline.limits import Limits

            limits = Limits(grant.policy, supervisor, sandbox.pid, [workspace.files, home.folder], found)
            scene.notes += stack.enter_context(closing(limits)).notes
        result.ending = supervisor.run()
        result.contacts = doors.close()
        touches, lost_events = lookout.finish()
    if lost_events:
        result.not_checked.append("touches that were undone: some events were lost (see fs.inotify in sysctl)")
    result.workspace = workspace.kind
    result.change_set = replace(scan(workspace, scene.survey, scene.rules), touches=touches)
    return result


def _with_workspace(plan: SandboxPlan, grant: Grant, scene: Scene, home: Home, workspace: Workspace) -> SandboxPlan:
    binds = [Bind(workspace.view, grant.place.repo, True), *scratch_gits(scene, workspace)]
    return furnish(replace(plan, overlays=workspace.overlays), grant, scene, home, binds)


def _start(grant: Grant, scene: Scene, plan_for: Callable[[Workspace], SandboxPlan]) -> tuple[Workspace, Sandbox]:
    """The overlay where it really works, else the copy."""
    survey, run, choice = scene.survey, scene.run, grant.request.workspace
    if survey.is_hidden(grant.cwd[len(survey.repo) + 1 :]):
        raise UsageError(f"{grant.cwd} is hidden from the command", "start from another folder")
    program = trusted_program("bwrap", scene.caller.environ, survey.repo)
    if program and choice != "copy":
        try:
            if survey.foreign:
                raise OverlayRefused(f"an overlay cannot write to {survey.foreign}, which has another owner or group")
            workspace = make_overlay(survey, scene.rules, run.files, run.scratch)
            return workspace, Sandbox(program, plan_for(workspace), workspace.view)
        except OverlayRefused as refusal:
            if choice == "overlay":
                raise diagnose(program) or HostError(refusal.message, "use --workspace copy") from None
            scene.notes.append(f"worked on a copy: {refusal.message}")
            remove(run.files)
    if (program is None or choice == "auto") and (problem := diagnose(program)):
        raise problem

    from sandboxrun.workspace.copy import make_copy

    workspace = make_copy(survey, run.files, lambda folders: counted(scene.caller, "copying", folders))
    return workspace, Sandbox(str(program), plan_for(workspace), workspace.view)
