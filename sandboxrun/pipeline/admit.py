"""From a request to a grant: all that is settled before anything is built."""

import os
import pwd

from msgspec import Struct

from sandboxrun.agents.access import Access, find_access
from sandboxrun.agents.profile import Agent, find_agent
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Request
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import Source, parse_policy, read_sources
from sandboxrun.policy.patterns import is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.sandbox.toolchain import find_command


class Grant(Struct, frozen=True):
    request: Request
    place: Place
    sources: tuple[Source, ...]
    rules: Rules
    agent: Agent
    cwd: str  # where the command starts
    command: str  # its program, as the host sees it
    access: Access = Access()

    @property
    def policy(self) -> Policy:
        return self.rules.policy


def admit(request: Request, place: Place) -> Grant:
    caller = request.caller
    if not request.argv:
        raise UsageError("no command given", "put it after `--`, as in `sandboxrun -- claude -p 'fix the tests'`")
    if request.allow_hosts and request.policy:
        raise UsageError(
            "--allow-host cannot widen a named policy", f"list the host under network.allow in {request.policy}"
        )
    sources = read_sources(request.policy, caller.cwd, caller.environ)
    policy = parse_policy(sources)
    agent = find_agent(policy, request.argv, caller.environ)
    cwd = os.path.realpath(caller.cwd)
    cwd = cwd if is_within(cwd, place.repo) else place.repo
    command = find_command(request.argv[0], caller.environ, cwd)
    access = find_access(agent, policy, request.argv, caller.environ, place.state)
    rules = compile_rules(policy, place.repo, agent.profile.discard)
    return Grant(request, place, sources, rules, agent, cwd, command, access)


def compile_rules(policy: Policy, repo: str, droppings: tuple[str, ...]) -> Rules:
    return Rules(
        policy, lambda path: os.path.isdir(f"{repo}/{path}") and not os.path.islink(f"{repo}/{path}"), droppings
    )


def login_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
