"""Git inside a run."""

from sandboxrun.fs.mounts import Bind
from sandboxrun.pipeline.scene import Scene
from sandboxrun.workspace.git.scratch import make_scratch_gits
from sandboxrun.workspace.space import Workspace


def scratch_gits(scene: Scene, workspace: Workspace) -> list[Bind]:
    return make_scratch_gits(workspace, scene.survey, scene.checkouts)
