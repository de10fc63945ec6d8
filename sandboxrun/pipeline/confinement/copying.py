"""Making the copy workspace."""

from functools import partial

from msgspec.structs import replace

from sandboxrun.pipeline.request import counted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.patterns import is_within
from sandboxrun.workspace.copy import make_copy
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.sharing import SHARED, plan_sharing
from sandboxrun.workspace.space import Workspace


def copy_workspace(scene: Scene) -> Workspace:
    sharing = plan_sharing(scene.survey, partial(_is_disposable, scene))
    shared = scene.inside(SHARED)
    workspace = make_copy(
        scene.survey,
        scene.run.files,
        {package: f"{shared}/{package}" for package in sharing.packages},
        scene.inside(scene.survey.repo),
        partial(_may_alter, scene),
        partial(counted, scene.caller, "copying"),
    )
    return replace(workspace, mounts=sharing.mounts, shared=sharing.stores)


def _is_disposable(scene: Scene, folder: str) -> bool:
    if any(is_within(named, folder) or is_within(folder, named) for named in _named_dependencies(scene)):
        return False
    return all(
        checkout.ignored([path + "/"]) and not any(tracked.startswith(path + "/") for tracked in checkout.tracked)
        for checkout, path in _nearest_checkout(scene, folder)
    )


def _named_dependencies(scene: Scene) -> list[str]:
    """What `write.allow` spells out at or below a node_modules or a virtualenv."""
    return [
        path
        for path in scene.rules.allow[0].literals
        if "node_modules" in path.split("/") or any(is_within(path, top) for top in scene.survey.virtualenvs)
    ]


def _may_alter(scene: Scene, path: str) -> bool:
    """Not what git would call modified, nor a file whose later edits could land."""
    is_tracked = any(inner in checkout.tracked for checkout, inner in _nearest_checkout(scene, path))
    return not is_tracked and not scene.rules.names_exactly(path)


def _nearest_checkout(scene: Scene, path: str) -> list[tuple[Checkout, str]]:
    """With the path from its top. Empty outside git."""
    above = sorted((c for c in scene.checkouts if is_within(path, c.path)), key=lambda checkout: len(checkout.path))
    return [(checkout, path.removeprefix(checkout.path).lstrip("/")) for checkout in above[-1:]]
