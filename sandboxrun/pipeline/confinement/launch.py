"""Choosing a workspace and an isolation by what really works here, and starting the sandbox."""

import os
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from sandboxrun.errors import HostError, NoIsolation, UsageError
from sandboxrun.fs.mounts import OWN
from sandboxrun.fs.programs import trusted_program
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import home_folder
from sandboxrun.sandbox.bwrap import OverlayRefused, Sandbox, diagnose
from sandboxrun.sandbox.confined import Confined
from sandboxrun.sandbox.plan import SandboxPlan
from sandboxrun.workspace.listing import foreign_file
from sandboxrun.workspace.overlay import make_overlay
from sandboxrun.workspace.space import Workspace

T = TypeVar("T")


def isolated(grant: Grant, scene: Scene, work: Callable[[Scene], T]) -> T:
    """Do work that calls `launch`: under bubblewrap, or where that cannot start, afresh under Landlock."""
    request, reason = grant.request, None
    is_forbidden = grant.policy.choice("isolation", strict="bwrap", default="auto") == "bwrap"
    if request.isolation != "landlock":
        try:
            return work(scene)
        except NoIsolation as problem:
            if is_forbidden or request.isolation == "bwrap" or request.workspace == "overlay":
                raise
            reason = problem
            _start_afresh(scene)
    elif is_forbidden:
        raise UsageError("the policy says `isolation: bwrap`", "leave out --isolation landlock")
    elif request.workspace == "overlay":
        raise UsageError("Landlock cannot mount an overlay", "leave out --workspace overlay")

    from sandboxrun.sandbox.landlock import DIFFERENCES, ruleset

    if lack := ruleset.diagnose():
        raise NoIsolation(f"{reason.message}; and {lack.message}", reason.hint) if reason else lack
    why = f", since bubblewrap cannot work here ({reason.message.removeprefix('no isolation: ')})" if reason else ""
    scene.notes.append(f"isolated by Landlock{why}: {DIFFERENCES}")
    return work(replace(scene, moves={scene.survey.repo: scene.run.files, OWN: f"{scene.run.scratch}/own"}))


def _start_afresh(scene: Scene) -> None:
    run = scene.run
    for path in (run.files, *(f"{run.scratch}/{name}" for name in os.listdir(run.scratch))):
        if path != run.listing:
            remove(path)
    scene.notes.clear()


def launch(grant: Grant, scene: Scene, plan_for: Callable[[Workspace], SandboxPlan]) -> tuple[Workspace, Confined]:
    """The overlay where it really works, else the copy."""
    survey, run, choice = scene.survey, scene.run, grant.request.workspace
    if survey.is_hidden(grant.cwd[len(survey.repo) + 1 :]):
        raise UsageError(f"{grant.cwd} is hidden from the command", "start from another folder")
    if scene.moves:
        from sandboxrun.pipeline.confinement.copying import copy_workspace
        from sandboxrun.sandbox.landlock.layout import Site
        from sandboxrun.sandbox.landlock.sandbox import Landlocked

        workspace = copy_workspace(scene)
        site = Site(scene.moves, home_folder(scene.caller.environ), (survey.repo, grant.place.state))
        return workspace, Landlocked(plan_for(workspace), site, workspace.view)
    program = trusted_program("bwrap", scene.caller.environ, survey.repo)
    if program and choice != "copy":
        try:
            if foreign := survey.foreign or foreign_file(survey.repo, survey.folders):
                raise OverlayRefused(f"an overlay cannot write to {foreign}, which has another owner or group")
            try:
                workspace = make_overlay(survey, scene.rules, run.files, run.scratch)
            except PermissionError:  # as on overlayfs, which takes no whiteouts
                raise OverlayRefused("the state folder's filesystem cannot hold an overlay") from None
            return workspace, Sandbox(program, plan_for(workspace), workspace.view)
        except OverlayRefused as refusal:
            if choice == "overlay":
                raise diagnose(program) or HostError(refusal.message, "use --workspace copy") from None
            scene.notes.append(f"worked on a copy: {refusal.message}")
            remove(run.files)
    if (program is None or choice == "auto") and (problem := diagnose(program)):
        raise problem

    from sandboxrun.pipeline.confinement.copying import copy_workspace

    workspace = copy_workspace(scene)
    return workspace, Sandbox(str(program), plan_for(workspace), workspace.view)
