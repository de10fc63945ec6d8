"""The command's private home, and what its agent finds there and in the environment."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from sandboxrun.agents.home import get_file, kept_home, put_file, same_sessions, seed_home
from sandboxrun.agents.profile import expand
from sandboxrun.fs import durable
from sandboxrun.fs.mounts import Bind, Mount
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.pipeline.confinement.connections import Connections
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
def open_home(grant: Grant, scene: Scene, connections: Connections, feedback: str) -> Iterator[Home]:
    """`feedback` is added to the instructions that the agent always reads, for this attempt alone."""
    profile = grant.agent.profile
    is_kept = grant.policy.choice("home", strict="fresh", default="fresh") == "keep"
    with ExitStack() as stack:
        if is_kept:
            layers = [layer.settings for layer in grant.policy.layers]
            folder = stack.enter_context(kept_home(_kept(grant, layers, sorted(grant.request.allow_hosts))))
        else:
            os.mkdir(folder := fresh_home(scene), 0o700)
        inside = home_inside(grant, scene, folder)
        variables = _seed(grant, scene, connections, folder, inside)
        mounts = [*_sessions(grant, scene, inside, stack)] if is_kept else []
        if is_kept and scene.moves and profile.resume_hint:
            scene.notes.append(f"to go on with an earlier conversation under Landlock, {profile.resume_hint}")
        if profile.share or profile.instructions:
            mounts += _shared(grant, inside)
        if path := profile.instructions:
            target = f"{inside}/{path}"
            own = next((mount for mount in mounts if mount.target == target), None)
            if feedback:
                mounts = [mount for mount in mounts if mount is not own] + [
                    _with_feedback(scene, own, target, feedback)
                ]
            if own or feedback:
                stack.callback(_restore, folder, path, get_file(folder, path) or None)
                variables |= {profile.instructions_env: target} if profile.instructions_env else {}
        if profile.login and grant.access.login:
            from sandboxrun.agents.login import lent_login

            stack.enter_context(lent_login(grant.access.login, profile.login, folder))
        elif profile.login:
            put_file(folder, profile.login.file, None)  # a run that was killed leaves its copy
        yield Home(folder, inside, variables, tuple(mounts))


def fresh_home(scene: Scene) -> str:
    return f"{scene.run.scratch}/home"


def home_inside(grant: Grant, scene: Scene, folder: str) -> str:
    """Where there are mounts, the user's own path, so that tools installed under it find themselves."""
    if scene.moves:
        return folder
    home = home_folder(grant.request.caller.environ)
    is_usable = home not in ("/", "/tmp") and not any(is_within(home, folder) for folder in (*SYSTEM, "/dev"))
    return home if is_usable else "/home/sandbox"


def _kept(grant: Grant, *identity: object) -> str:
    return f"{grant.place.folder}/homes/{grant.agent.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def _seed(grant: Grant, scene: Scene, connections: Connections, folder: str, inside: str) -> dict[str, str]:
    """Write the agent's settings, and return its variables."""
    environ, profile = grant.request.caller.environ, grant.agent.profile
    values = connections.variables | {
        "repo": scene.inside(grant.place.repo),
        "cwd": scene.inside(grant.cwd),
        "home": inside,
    }
    variables: dict[str, str] = expand(profile.env.set, values)
    variables |= {name: environ[name] for name in profile.env.pass_ or () if name in environ}
    seed_home(folder, profile.home, values)
    for endpoint in profile.endpoints:
        key = next((values[name] for name in endpoint.keys if name in values), None)
        if key and (url := next((values[name] for name in endpoint.url_env if name in values), None)):
            own = values | {"key": key, "key_tail": key[-20:], "url": url}
            variables |= expand(endpoint.env, own)
            seed_home(folder, endpoint.home, own)
    return variables


def _sessions(grant: Grant, scene: Scene, inside: str, stack: ExitStack) -> Iterator[Mount]:
    """They belong to the policy's files, not their content, so a conversation outlives an edit of the policy."""
    for path in grant.agent.profile.sessions:
        folder = _kept(grant, path, [os.path.realpath(layer.path) for layer in grant.policy.layers])
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chmod(folder, 0o700)
        if scene.moves and grant.agent.profile.sessions_by_cwd:
            stack.enter_context(same_sessions(folder, grant.cwd, scene.inside(grant.cwd)))
        yield Bind(folder, f"{inside}/{path}", True)


def _shared(grant: Grant, inside: str) -> Iterator[Mount]:
    from sandboxrun.agents.shared import Bounds, shared_mounts

    home, profile = home_folder(grant.request.caller.environ), grant.agent.profile
    bounds = Bounds(os.path.realpath(home), grant.place.repo, grant.place.state)
    for path in filter(None, (profile.instructions, *profile.share)):
        yield from shared_mounts(f"{home}/{path}", f"{inside}/{path}", bounds)


def _with_feedback(scene: Scene, own: Mount | None, target: str, feedback: str) -> Bind:
    text = b""
    if isinstance(own, Bind):
        with suppress(OSError), open(own.source, "rb") as file:
            text = file.read() + b"\n\n"
    durable.replace(source := f"{scene.run.scratch}/instructions", text + feedback.encode(errors="replace"), sync=False)
    return Bind(source, target)


def _restore(folder: str, path: str, content: bytes | None) -> None:
    """Put back what a mount point displaced."""
    with suppress(OSError):
        put_file(folder, path, content)
