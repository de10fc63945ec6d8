"""Making the copy workspace."""

from sandboxrun.pipeline.request import counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.workspace.copy import make_copy
from sandboxrun.workspace.space import Workspace


def copy_workspace(scene: Scene) -> Workspace:
    return make_copy(scene.survey, scene.run.files, lambda folders: counted(scene.caller, "copying", folders))
