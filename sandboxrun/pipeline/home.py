"""The command's private home, and what its agent finds there and in the environment."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun.agents.home import expand, kept_home, seed_home
from sandboxrun.fs.mounts import Mount
from sandboxrun.pipeline.admit import Grant
from sandboxrun.pipeline.connections import Connections
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.root import SYSTEM


class Home(Struct, frozen=True):
    folder: str  # on the host
    inside: str
    variables: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()


@contextmanager
def open_home(grant: Grant, scene: Scene, connections: Connections) -> Iterator[Home]:
    environ, profile = grant.request.caller.environ, grant.agent.profile
    keys = [connections.variables[key] for e in profile.endpoints for key in e.keys if key in connections.variables]
    values = connections.variables | {"repo": grant.place.repo, "key_tail": keys[0][-20:] if keys else ""}
    variables = {name: environ[name] for name in profile.env.pass_ or () if name in environ}
    variables |= {name: expand(value, values) for name, value in profile.env.set.items()}
    with _host_folder(grant, scene) as folder:
        seed_home(folder, profile, values)
        yield Home(folder, _inside(grant), variables)


def _inside(grant: Grant) -> str:
    """The user's own path, so that tools installed under it find themselves."""
    home = home_folder(grant.request.caller.environ)
    is_usable = home not in ("/", "/tmp") and not any(is_within(home, folder) for folder in (*SYSTEM, "/dev"))
    return home if is_usable else "/home/sandbox"


@contextmanager
def _host_folder(grant: Grant, scene: Scene) -> Iterator[str]:
    """Each agent and policy keeps its own."""
    if grant.policy.choice("home", strict="fresh", default="fresh") == "fresh":
        os.mkdir(f"{scene.run.scratch}/home", 0o700)
        yield f"{scene.run.scratch}/home"
        return
    policy = hashlib.sha256(repr([layer.settings for layer in grant.policy.layers]).encode()).hexdigest()[:16]
    with kept_home(f"{grant.place.folder}/homes/{grant.agent.name}-{policy}") as home:
        yield home
