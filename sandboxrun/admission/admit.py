"""The admission of a request: everything that is decided before a sandbox is built."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.admission.locks import lockdown_findings, task_findings, unreachable_ledger
from sandboxrun.agents.access import Access, find_access
from sandboxrun.agents.profile import NO_AGENT, Agent, find_agent
from sandboxrun.caller import Caller
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.errors import PolicyError, UsageError
from sandboxrun.fs.host import find_command, identity_of, login_name
from sandboxrun.fs.paths import is_within, relative_to
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.rules import Rules
from sandboxrun.network.plan import allowlist
from sandboxrun.policy.grants import NO_GRANTS, UserGrants, load_grants, validate_grants
from sandboxrun.policy.hints import GRANT_KEYS, GRANT_OPTIONS
from sandboxrun.policy.hosts import Allowlist
from sandboxrun.policy.load import (
    REPOSITORY_FILE,
    Source,
    generated_layer,
    grants_in,
    literal_layer,
    parse_policy,
    read_sources,
    with_grants,
    with_profile,
)
from sandboxrun.policy.schema import LAND_CHOICES, Policy
from sandboxrun.repo.state import Location
from sandboxrun.sandbox.backends import ISOLATION_CHOICES, WORKSPACE_CHOICES, SandboxChoice
from sandboxrun.store.runs import Start, find_run
from sandboxrun.store.sqlite_ledger import Unreachable
from sandboxrun.workspace.repository import compile_rules
lazy from sandboxrun.admission.commands import fetch_credential
lazy from sandboxrun.admission.ineffective import ineffective_lines, line_warning
lazy from sandboxrun.admission.quotas import charge_run
lazy from sandboxrun.agents.turns import is_interactive
lazy from sandboxrun.checks.runner import Requirements, check_requirements

_MAX_WARNINGS = 10


class Request(Struct, frozen=True, kw_only=True):
    """A command to run, with the options of the command line or the API."""

    caller: Caller
    argv: tuple[str, ...]
    policy: str | None = None
    grants: UserGrants = NO_GRANTS  # for this run alone, as they were typed
    publish: tuple[int, ...] = ()
    review: bool = False
    land: str | None = None
    start_from: str | None = None  # the kept run on whose work this one starts
    hidden_before: tuple[str, ...] = ()  # the `hide` patterns of that run
    user: str | None = None  # whom the caller claims to act for; nothing verifies this
    profile: str | None = None
    task: str | None = None
    parent: str | None = None
    labels: dict[str, str] = {}
    env_file: str | None = None
    bundle: str | None = None  # take the changes from this file, and run nothing
    workspace: str = "auto"
    isolation: str = "auto"
    streams: tuple[int, int, int] = (0, 1, 2)

    @property
    def claimed_user(self) -> str:
        return login_name() if self.user is None else self.user

    @property
    def choice(self) -> SandboxChoice:
        return SandboxChoice(self.isolation, self.workspace)

    @property
    def env_path(self) -> str | None:
        return self.env_file and os.path.realpath(os.path.join(self.caller.cwd, self.env_file))

    def pending_signal(self) -> int:
        return self.caller.interrupts.pending() if self.caller.interrupts else 0


class Admission(Struct, frozen=True, kw_only=True):
    request: Request
    location: Location
    sources: tuple[Source, ...]  # the policy's layers, as they were read
    rules: Rules
    cwd: str  # where the command starts
    program: str = ""  # the command's path on the host
    agent: Agent = NO_AGENT
    access: Access = Access()
    parents: tuple[str, ...] = ()  # the runs that delegated this one, the nearest first
    required: dict[str, str] = {}  # the files that `requires` froze
    denials: tuple[Finding, ...] = ()  # with any of these, the run may not start

    @property
    def policy(self) -> Policy:
        return self.rules.policy

    @property
    def published_ports(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*(rule.value for rule in self.policy.network.publish), *self.request.publish)))

    @property
    def lands_by_turn(self) -> bool:
        """Whether changes land after each of the agent's turns. A later layer's `land: exit` outranks the option."""
        request, layers = self.request, self.policy.layers
        is_barred = request.review or any(layer.values.get("land") == "exit" for layer in layers[1:])
        mode = request.land or self.policy.land.value
        if is_barred or mode == "exit" or not self.agent.profile.turns:
            return False

        return mode == "turn" or (all(map(os.isatty, request.streams[:2])) and is_interactive(self.agent, request.argv))

    @property
    def policy_file(self) -> str | None:
        """The policy file that hints should name. It is None under the default policy, where they offer a grant."""
        return self.policy.layers[0].name if self.request.policy or self.parents else None

    def current_hosts(self) -> Allowlist:
        """Return the hosts that the run may reach by now, since the user may change their grants while it goes on."""
        caller, repo = self.request.caller, self.location.repo
        if self.policy_file:
            return allowlist(self.policy)
        hosts = (*load_grants(repo, caller.environ).host, *self.request.grants.host)
        sources = with_grants(self.sources, replace(grants_in(self.sources), host=hosts))
        return _hosts_under(sources, self.location.policy_cache)

    def start_record(self) -> Start:
        """Return what is stored with the run, so that it can be evaluated again."""
        request, litter = self.request, self.agent.profile.discard
        argv, user = request.caller.redact((request.argv, request.claimed_user))
        repo, env_path = self.location.repo, request.env_path
        return Start(repo, argv, self.sources, litter, self.parents, user, env_path, request.choice, identity_of(repo))


def locate(request: Request) -> Location:
    """Refuse values that only the API can pass, load the --env-file, and find the repository and the state folder."""
    caller, environ = request.caller, request.caller.environ
    texts = (*request.argv, caller.cwd, caller.repo, request.policy, request.env_file, *environ, *environ.values())
    if any("\0" in text for text in texts if text):
        raise UsageError("an argument, path or variable holds a NUL character", "pass such data on stdin")
    for name, choices in (("workspace", WORKSPACE_CHOICES), ("isolation", ISOLATION_CHOICES)):
        if (choice := getattr(request, name)) not in choices:
            raise UsageError(f"there is no {name} {choice!r}", f"choose from {', '.join(choices)}")
    if request.land not in (None, *LAND_CHOICES):
        raise UsageError(f"changes cannot land at {request.land!r}", f"choose from {', '.join(LAND_CHOICES)}")
    if not all(isinstance(port, int) and 0 < port < 1 << 16 for port in request.publish):
        raise UsageError("--publish takes a port from 1 to 65535", "as in --publish 3000")
    if request.env_file:
        caller.load_env_file(request.env_file)
    location = caller.open_location()
    log.debug(f"the repository is {location.repo}, and its state is in {location.folder}")
    return location


def admit(request: Request, location: Location) -> Admission:
    """Load the policy, and check the user, the locks, the requirements and the quotas on runs."""
    if not request.argv:
        raise UsageError("no command given", "put it after `--`, as in `sandboxrun -- claude -p 'fix the tests'`")
    for kind, _ in request.grants if request.policy or request.parent else ():
        hint = f"list it under {GRANT_KEYS[kind]} in {request.policy or 'the policy'}"
        raise UsageError(f"{GRANT_OPTIONS[kind]} cannot widen a named policy", hint)
    admission = _admission_under(request, location, *_sources(request, location))
    if not request.policy and len(admission.policy.layers) > 1:
        _warn_of_repository_file(admission)
    log.debug(f"the policy's layers are {', '.join(layer.path for layer in admission.policy.layers)}")
    log.debug(f"the agent profile is {admission.agent.name}")
    if request.land == "turn" and not admission.agent.profile.turns:
        hint = "leave out --land, and use `sandboxrun apply last` to land its work while it runs"
        raise UsageError(f"{request.argv[0]} is no agent that can tell when its turn ends", hint)
    try:
        return _check_conditions(admission)
    except Unreachable as error:
        return replace(admission, denials=(unreachable_ledger(error, "refuse"),))


def nearest_policy(request: Request, location: Location) -> Policy:
    """Return the requested policy, or an empty one if that cannot be loaded. This only tells where secrets are."""
    with suppress(PolicyError, UsageError):  # this may be the very error that is being reported
        return parse_policy(read_sources(request.policy, request.caller.cwd, request.caller.environ, location.repo))
    return parse_policy([literal_layer("built-in", "hide", ())])


def narrowed(admission: Admission, sources: tuple[Source, ...]) -> Admission:
    """Return the same run under more layers."""
    return replace(
        _admission_under(admission.request, admission.location, admission.parents, sources), required=admission.required
    )


def judge_user(policy: Policy, user: str, caller: Caller) -> Iterator[Finding]:
    """Yield a denial for each layer that has `users` and does not list this one."""
    for rule in policy.users:
        allow, variable = rule.value.allow, rule.value.from_env
        listed = {name.strip() for name in (*allow, *caller.environ.get(variable or "", "").split(","))} - {""}
        if user not in listed:
            fix = f"set {variable} to a comma-separated list with it" if variable else "add it to users.allow"
            cause = "is not listed" if listed else "is not admitted, since the list of users is empty"
            yield Finding(rule.key, "refuse", f"user '{user}' {cause}; {fix}", None, rule.source)


def check_policy_requirements(caller: Caller, location: Location, rules: Rules, choice: SandboxChoice) -> Requirements:
    return check_requirements(rules.policy, location.repo, CheckSandbox(caller, location, rules, choice).failure_of)


@lru_cache(4)
def _hosts_under(sources: tuple[Source, ...], cache: str) -> Allowlist:
    return allowlist(parse_policy(sources, cache))


def _sources(request: Request, location: Location) -> tuple[tuple[str, ...], tuple[Source, ...]]:
    """Return the chain of parent runs and the policy's layers. A delegated run starts from its parent's layers."""
    caller, cache = request.caller, location.policy_cache
    parents: tuple[str, ...] = ()
    grants = validate_grants(request.grants, caller.cwd, location, caller.environ)
    sources = read_sources(request.policy, caller.cwd, caller.environ, location.repo, cache, grants)
    if request.parent:
        parent = find_run(location.state, location.folder, request.parent)
        start = parent.load_start()
        if not request.policy:
            sources = tuple(source for source in sources if source.is_repository_file)
        parents, sources = (parent.id, *start.parents), (*start.sources, *sources)
    if request.profile is not None:
        sources = with_profile(sources, request.profile, cache)
    if (path := request.env_path) and is_within(path, location.repo):
        sources += (literal_layer("--env-file", "hide", [relative_to(path, location.repo)]),)
    if request.hidden_before:  # an added layer changes the policy, and with it the agent's kept home
        patterns = set(request.hidden_before).difference(rule.value for rule in parse_policy(sources, cache).hide)
        sources += (generated_layer("--from", "hide", sorted(patterns)),) if patterns else ()
    return parents, sources


def _warn_of_repository_file(admission: Admission) -> None:
    lines = ineffective_lines(admission.policy, admission.location.repo, admission.cwd)
    for rule, message in islice((line for line in lines if REPOSITORY_FILE in str(line[0].source)), _MAX_WARNINGS):
        warning = line_warning(rule, message)
        admission.request.caller.notify(replace(warning, message=f"{rule.key}: {warning.message}"))


def _admission_under(
    request: Request, location: Location, parents: tuple[str, ...], sources: tuple[Source, ...]
) -> Admission:
    """Work out what these layers mean for the request, without checking any condition."""
    environ, policy = request.caller.environ, parse_policy(sources, location.policy_cache)
    agent = find_agent(policy, request.argv, environ) if request.bundle is None else NO_AGENT
    cwd = request.caller.cwd_in(location.repo)
    rules = compile_rules(policy, location.repo, agent.profile.discard)
    admission = Admission(request=request, location=location, sources=sources, rules=rules, cwd=cwd, parents=parents)
    if request.bundle is not None:
        return admission
    program = find_command(request.argv[0], environ, cwd)
    for rule in policy.credentials:
        if rule.value.from_command and not environ.get(rule.value.env, "").strip():
            fetch_credential(request.caller, rule, location.repo)
    access = find_access(agent, policy, request.argv, environ, location.state)
    return replace(admission, program=program, agent=agent, access=access)


def _check_conditions(admission: Admission) -> Admission:
    request, caller, location = admission.request, admission.request.caller, admission.location
    denials = lockdown_findings(caller, location.state, "refuse")
    if any(denial.rule == "ledger" for denial in denials):  # asking it about the task would wait for it again
        return replace(admission, denials=tuple(denials))
    denials += judge_user(admission.policy, request.claimed_user, caller)
    denials += task_findings(caller, location, request.task) if request.task else ()
    if not denials and admission.policy.requires:
        required = check_policy_requirements(caller, location, admission.rules, request.choice)
        denials += required.findings
        admission = replace(narrowed(admission, (*admission.sources, required.layer)), required=required.frozen)
    if not denials and admission.policy.quotas:
        denials += charge_run(caller, location, admission.policy, request.claimed_user)
    return replace(admission, denials=tuple(denials))
