"""What the sandbox holds beside the workspace: mounts and environment."""

import os
from functools import cache

from msgspec.structs import replace

from sandboxrun.agents.home import clear_mount_points
from sandboxrun.fs.mounts import Bind, Mount
from sandboxrun.pipeline.admission.admit import Grant, login_name
from sandboxrun.pipeline.confinement.home import Home
from sandboxrun.pipeline.confinement.tools import gather_tools
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import home_folder
from sandboxrun.sandbox import root
from sandboxrun.sandbox.clients import client_settings
from sandboxrun.sandbox.environment import build_environment
from sandboxrun.sandbox.plan import SandboxPlan
from sandboxrun.workspace.secrets import hidden_entries

_HOME_SECRETS = (
    ".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".docker", ".kube", ".condarc",
    ".cargo/credentials.toml", ".cargo/credentials", ".config/pip/pip.conf", ".config/gh", ".m2/settings.xml",
)  # fmt: skip
_SYSTEM_SECRETS = ("/usr/etc/npmrc", "/usr/local/etc/npmrc", "/usr/pip.conf", "/usr/local/pip.conf")


def furnish(plan: SandboxPlan, grant: Grant, scene: Scene, home: Home, workspace: list[Mount]) -> SandboxPlan:
    """Complete a plan that holds the command, and the variables of its connections."""
    environ = grant.request.caller.environ
    user_home = home_folder(environ)
    credentials = filter(os.path.exists, (*_SYSTEM_SECRETS, *(f"{user_home}/{name}" for name in _HOME_SECRETS)))
    private = [grant.place.state, *scene.survey.outside, *map(os.path.realpath, credentials)]
    tools = gather_tools(grant, scene, home.inside, private, use_overlays=bool(plan.overlays))
    files, environment = client_settings(environ, tools.variables | _environment(grant, scene, home))
    shown = [*root.system_mounts(login_name(), home.inside), *home.mounts]
    covers = root.masks(shown, [grant.place.repo, *private])
    mounts = root.in_mount_order(
        [*shown, *tools.mounts, *files, *covers, Bind(home.folder, home.inside, True), *workspace]
    )
    clear_mount_points(home.folder, home.inside, mounts)
    return replace(
        plan, mounts=mounts, overlays=plan.overlays + tools.overlays, environment=environment | plan.environment
    )


def _environment(grant: Grant, scene: Scene, home: Home) -> dict[str, str]:
    hidden_names = cache(lambda: {name for _, name, _ in hidden_entries(scene.survey)})
    ours = {"HOME": home.inside, "USER": login_name(), "LOGNAME": login_name(), "SANDBOXRUN_RUN": scene.run.id}
    return home.variables | ours | build_environment(grant.policy, grant.request.caller.environ, hidden_names)
