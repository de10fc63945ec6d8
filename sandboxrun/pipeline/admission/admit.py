"""From a request to a grant: all that is settled before anything is built."""

import os
import pwd

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.agents.access import Access, find_access
from sandboxrun.agents.profile import NO_AGENT, Agent, find_agent
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Request
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import REPOSITORY_FILE, Source, literal_layer, parse_policy, read_sources, with_profile
from sandboxrun.policy.patterns import is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.sandbox.toolchain import find_command
from sandboxrun.store.runs import find_run


class Grant(Struct, frozen=True):
    request: Request
    place: Place
    sources: tuple[Source, ...]
    rules: Rules
    agent: Agent
    cwd: str  # where the command starts
    command: str  # its program, as the host sees it
    access: Access = Access()
    parents: tuple[str, ...] = ()
    required: dict[str, str] = {}

    @property
    def policy(self) -> Policy:
        return self.rules.policy


def admit(request: Request, place: Place) -> Grant:
    caller = request.caller
    if not request.argv:
        raise UsageError("no command given", "put it after `--`, as in `sandboxrun -- claude -p 'fix the tests'`")
    if request.allow_hosts and (request.policy or request.parent):
        raise UsageError(
            "--allow-host cannot widen a named policy", f"list the host under network.allow in {request.policy or 'it'}"
        )
    parents, sources = _sources(request, place)
    policy = parse_policy(sources, place.policy_cache)
    if request.bundle is not None:
        return Grant(request, place, sources, compile_rules(policy, place.repo, ()), NO_AGENT, place.repo, "")
    agent = find_agent(policy, request.argv, caller.environ)
    cwd = os.path.realpath(caller.cwd)
    cwd = cwd if is_within(cwd, place.repo) else place.repo
    command = find_command(request.argv[0], caller.environ, cwd)
    access = find_access(agent, policy, request.argv, caller.environ, place.state)
    rules = compile_rules(policy, place.repo, agent.profile.discard)
    return Grant(request, place, sources, rules, agent, cwd, command, access, parents)


def _sources(request: Request, place: Place) -> tuple[tuple[str, ...], tuple[Source, ...]]:
    """The chain of parent runs, and the layers. A delegate's base is its parent's whole policy."""
    caller = request.caller
    parents: tuple[str, ...] = ()
    sources = read_sources(request.policy, caller.cwd, caller.environ, place.repo, place.policy_cache)
    if request.parent:
        parent = find_run(place.state, place.folder, request.parent)
        start = parent.load_start()
        own = sources if request.policy else [source for source in sources if source.path.endswith(REPOSITORY_FILE)]
        parents, sources = (parent.id, *start.parents), (*start.sources, *own)
    if request.profile is not None:
        sources = with_profile(sources, request.profile)
    if request.env_file and is_within(path := os.path.realpath(os.path.join(caller.cwd, request.env_file)), place.repo):
        sources += (literal_layer("--env-file", "hide", [path[len(place.repo) + 1 :]]),)
    return parents, sources


def narrowed(grant: Grant, sources: tuple[Source, ...]) -> Grant:
    """The same run under more layers."""
    request, policy = grant.request, parse_policy(sources)
    agent = NO_AGENT if grant.agent is NO_AGENT else find_agent(policy, request.argv, request.caller.environ)
    access = find_access(agent, policy, request.argv, request.caller.environ, grant.place.state)
    rules = compile_rules(policy, grant.place.repo, agent.profile.discard)
    return replace(grant, sources=sources, rules=rules, agent=agent, access=access)


def compile_rules(policy: Policy, repo: str, droppings: tuple[str, ...]) -> Rules:
    return Rules(
        policy, lambda path: os.path.isdir(f"{repo}/{path}") and not os.path.islink(f"{repo}/{path}"), droppings
    )


def login_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def claimed_user(request: Request) -> str:
    return login_name() if request.user is None else request.user
