"""What the sandbox holds beside the workspace: mounts and environment."""

import os
from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from sandboxrun.agents.home import clear_mount_points
from sandboxrun.errors import PolicyError
from sandboxrun.fs.mounts import Bind
from sandboxrun.pipeline.admit import Grant, login_name
from sandboxrun.pipeline.home import Home
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox import root
from sandboxrun.sandbox.environment import build_environment
from sandboxrun.sandbox.plan import SandboxPlan
from sandboxrun.sandbox.toolchain import toolchain_mounts
from sandboxrun.workspace.secrets import hidden_entries

_HOME_SECRETS = (".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".docker", ".kube")


def furnish(plan: SandboxPlan, grant: Grant, scene: Scene, home: Home, workspace: list[Bind]) -> SandboxPlan:
    """Complete a plan that holds the command, and the variables of its connections."""
    environ = grant.request.caller.environ
    shown = [
        *root.system_mounts(login_name(), home.inside),
        *toolchain_mounts(grant.command, environ, grant.place.repo),
        *home.mounts,
        *_listed_mounts(grant),
    ]
    named = {mount.target for mount in shown}
    credentials = (path for name in _HOME_SECRETS if (path := f"{home_folder(environ)}/{name}") not in named)
    private = [grant.place.state, grant.place.repo, *scene.survey.outside, *map(os.path.realpath, credentials)]
    mounts = root.in_mount_order(
        [*shown, *root.masks(shown, private), Bind(home.folder, home.inside, True), *workspace]
    )
    clear_mount_points(home.folder, home.inside, mounts)
    return replace(plan, mounts=mounts, environment=_environment(grant, scene, home) | plan.environment)


def _environment(grant: Grant, scene: Scene, home: Home) -> dict[str, str]:
    hidden_names = cache(lambda: {name for _, name, _ in hidden_entries(scene.survey)})
    ours = {"HOME": home.inside, "USER": login_name(), "LOGNAME": login_name(), "SANDBOXRUN_RUN": scene.run.id}
    return home.variables | ours | build_environment(grant.policy, grant.request.caller.environ, hidden_names)


def _listed_mounts(grant: Grant) -> Iterator[Bind]:
    home = home_folder(grant.request.caller.environ)
    for rule in grant.policy.granted("mounts"):
        path = os.path.normpath(home + rule.pattern[1:] if rule.pattern.startswith("~") else rule.pattern)
        real, where = os.path.realpath(path), f"{rule.source}: mounts: {rule.pattern}"
        if not os.path.exists(path):
            raise PolicyError(f"{where} does not exist", "create it, or remove that line")
        if any(is_within(real, folder) for folder in (grant.place.repo, grant.place.state, "/proc", "/dev")):
            raise PolicyError(f"{where} is in the repository, the state folder, /proc or /dev", "remove that line")
        if real == "/" or is_within(os.path.realpath(home), real):
            raise PolicyError(f"{where} holds your whole home folder", "list only the folders that the command needs")
        yield Bind(real, path)
