"""Choosing a workspace and an isolation by what really works here, and starting the sandbox."""

from collections.abc import Callable

from sandboxrun.errors import HostError, UsageError
from sandboxrun.fs.programs import trusted_program
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.admit import Grant
from sandboxrun.pipeline.scene import Scene
from sandboxrun.sandbox.bwrap import OverlayRefused, Sandbox, diagnose
from sandboxrun.sandbox.plan import SandboxPlan
from sandboxrun.workspace.listing import foreign_file
from sandboxrun.workspace.overlay import make_overlay
from sandboxrun.workspace.space import Workspace


def launch(grant: Grant, scene: Scene, plan_for: Callable[[Workspace], SandboxPlan]) -> tuple[Workspace, Sandbox]:
    """The overlay where it really works, else the copy."""
    survey, run, choice = scene.survey, scene.run, grant.request.workspace
    if survey.is_hidden(grant.cwd[len(survey.repo) + 1 :]):
        raise UsageError(f"{grant.cwd} is hidden from the command", "start from another folder")
    program = trusted_program("bwrap", scene.caller.environ, survey.repo)
    if program and choice != "copy":
        try:
            if foreign := survey.foreign or foreign_file(survey.repo, survey.folders):
                raise OverlayRefused(f"an overlay cannot write to {foreign}, which has another owner or group")
            workspace = make_overlay(survey, scene.rules, run.files, run.scratch)
            return workspace, Sandbox(program, plan_for(workspace), workspace.view)
        except OverlayRefused as refusal:
            if choice == "overlay":
                raise diagnose(program) or HostError(refusal.message, "use --workspace copy") from None
            scene.notes.append(f"worked on a copy: {refusal.message}")
            remove(run.files)
    if (program is None or choice == "auto") and (problem := diagnose(program)):
        raise problem

    from sandboxrun.pipeline.copying import copy_workspace

    workspace = copy_workspace(scene)
    return workspace, Sandbox(str(program), plan_for(workspace), workspace.view)
