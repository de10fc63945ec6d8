"""Signing an agent in: its own command runs confined, with no repository, and one file of its home is kept."""

import os
import tempfile
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.agents.access import Access, login_path
from sandboxrun.agents.login import read_login, save_login
from sandboxrun.agents.profile import Agent, Login, load_agent, profile_files
from sandboxrun.errors import UsageError
from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.admission.admit import Grant, compile_rules
from sandboxrun.pipeline.confinement.attempt import attempt
from sandboxrun.pipeline.confinement.home import fresh_home
from sandboxrun.pipeline.place import open_place, refuse_nesting
from sandboxrun.pipeline.request import Caller, Request
from sandboxrun.pipeline.scene import open_scene
from sandboxrun.policy.document import nearest
from sandboxrun.policy.load import Source, parse_policy
from sandboxrun.sandbox.toolchain import find_command
from sandboxrun.store.runs import create_run, new_id
from sandboxrun.store.state import open_state, state_path


def sign_in(caller: Caller, name: str, argv: tuple[str, ...] = (), allow_hosts: tuple[str, ...] = ()) -> None:
    """`argv` stands in for the profile's own command. An earlier login stays until a new one has been made."""
    agent, login, path = _find(caller, name)
    argv = argv or login.command
    sources = (Source("login", b"version: 1"),)
    policy = parse_policy(sources)
    command = find_command(argv[0], caller.environ, caller.cwd)
    argv = (command, *argv[1:]) if "/" in argv[0] else argv
    with tempfile.TemporaryDirectory(prefix="sandboxrun-login-") as empty:
        place = open_place(replace(caller, repo=empty))
        request = Request(caller=caller, argv=argv, allow_hosts=allow_hosts)
        rules, access = compile_rules(policy, place.repo, ()), Access(hosts=login.hosts + login.sign_in_hosts)
        grant = Grant(request, place, sources, rules, agent, place.repo, command, access)
        try:
            with create_run(place.folder, new_id()) as run:
                scene = open_scene(caller, run, place.repo, rules)
                code = attempt(grant, scene).ending.exit_code
                content = read_login(fresh_home(scene), login)
        finally:
            remove(place.folder)
    if not content:
        raise UsageError(f"{name} ended with {code} and saved no login", f"try `sandboxrun login {name}` again")
    with locked(os.path.dirname(path)):
        save_login(path, content)


def sign_out(caller: Caller, name: str) -> bool:
    """Whether there was a login."""
    path = _find(caller, name)[2]
    with locked(os.path.dirname(path)), suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False


def _find(caller: Caller, name: str) -> tuple[Agent, Login, str]:
    refuse_nesting()
    files = profile_files(caller.environ)
    if name not in files:
        raise UsageError(f"there is no agent '{name}'", nearest(name, sorted(files)))
    agent = load_agent(name, files)
    if not (login := agent.profile.login) or not login.command:
        keys = ", ".join(key for endpoint in agent.profile.endpoints for key in endpoint.keys)
        raise UsageError(f"{name} has no login", f"set one of {keys}" if keys else f"add `login` to {files[name]}")
    path = login_path(open_state(state_path(caller.environ, caller.cwd)), agent)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return agent, login, path
