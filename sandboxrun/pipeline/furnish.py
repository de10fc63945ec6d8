"""What the sandbox holds beside the workspace: mounts, home and environment."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from sandboxrun.agents.home import clear_mount_points, expand, kept_home, seed_home
from sandboxrun.errors import PolicyError
from sandboxrun.fs.mounts import Bind, Mount
from sandboxrun.pipeline.admit import Grant, login_name
from sandboxrun.pipeline.connections import Connections
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox import root
from sandboxrun.sandbox.environment import build_environment
from sandboxrun.sandbox.toolchain import toolchain_mounts
from sandboxrun.workspace.secrets import hidden_entries

_HOME_SECRETS = (".ssh", ".gnupg", ".aws", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".docker", ".kube")


def home_inside(grant: Grant) -> str:
    """The user's own path, so that tools installed under it find themselves."""
    home = home_folder(grant.request.caller.environ)
    is_usable = home not in ("/", "/tmp") and not any(is_within(home, folder) for folder in (*root.SYSTEM, "/dev"))
    return home if is_usable else "/home/sandbox"


@contextmanager
def private_home(grant: Grant, scene: Scene) -> Iterator[str]:
    """The host folder behind the command's home. Each agent and policy keeps its own."""
    if grant.policy.choice("home", strict="fresh", default="fresh") == "fresh":
        os.mkdir(f"{scene.run.scratch}/home", 0o700)
        yield f"{scene.run.scratch}/home"
        return
    policy = hashlib.sha256(repr([layer.settings for layer in grant.policy.layers]).encode()).hexdigest()[:16]
    with kept_home(f"{grant.place.folder}/homes/{grant.agent.name}-{policy}") as home:
        yield home


def environment(grant: Grant, scene: Scene, connections: Connections, home: str) -> dict[str, str]:
    """Also writes the agent's settings, which name the same placeholders, into `home`."""
    environ, profile = grant.request.caller.environ, grant.agent.profile
    keys = [connections.variables[key] for e in profile.endpoints for key in e.keys if key in connections.variables]
    variables = connections.variables | {"repo": grant.place.repo, "key_tail": keys[0][-20:] if keys else ""}
    seed_home(home, profile, variables)
    for_agent = {name: environ[name] for name in profile.env.pass_ or () if name in environ}
    for_agent |= {name: expand(value, variables) for name, value in profile.env.set.items()}
    hidden_names = cache(lambda: {name for _, name, _ in hidden_entries(scene.survey)})
    ours = {"HOME": home_inside(grant), "USER": login_name(), "LOGNAME": login_name(), "SANDBOXRUN_RUN": scene.run.id}
    return for_agent | ours | build_environment(grant.policy, environ, hidden_names) | connections.variables


def mounts(grant: Grant, scene: Scene, home: str, workspace: list[Bind]) -> tuple[Mount, ...]:
    environ, inside = grant.request.caller.environ, home_inside(grant)
    shown = [
        *root.system_mounts(login_name(), inside),
        *toolchain_mounts(grant.command, environ, grant.place.repo),
        *_listed_mounts(grant),
    ]
    named = {mount.target for mount in shown}
    credentials = (path for name in _HOME_SECRETS if (path := f"{home_folder(environ)}/{name}") not in named)
    private = [grant.place.state, grant.place.repo, *scene.survey.outside, *map(os.path.realpath, credentials)]
    ordered = root.in_mount_order([*shown, *root.masks(shown, private), Bind(home, inside, True), *workspace])
    clear_mount_points(home, inside, ordered)
    return ordered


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
