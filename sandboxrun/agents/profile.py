"""Profiles, which say what an agent needs in the sandbox. They come from profiles/ and the user's agents folder."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal
lazy import json

from msgspec import Struct, field
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.agents.endpoints import Endpoint, HomePath, HomeSettings, Hosts, Login, ProviderChoice
from sandboxrun.errors import PolicyError
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.policy.document import read_document, suggest
from sandboxrun.policy.load import read_file
from sandboxrun.policy.schema import Policy
from sandboxrun.policy.values import Patterns, Variable
from sandboxrun.repo.state import config_folder

_RUNNERS = ("npx", "bunx", "pnpx", "uvx", "npm exec", "pnpm dlx", "yarn dlx", "bun x", "pipx run", "uv tool run")
_OPTIONS_WITH_VALUE = ("--python", "--with", "--index", "--index-url", "--registry", "--cache", "--prefix")
_MAX_BYTES = 1 << 20
_NEEDS_NO_MODEL = frozenset({"--version", "-v", "-V", "--help", "-h"})


def _check_regex(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


class AgentEnv(Struct, frozen=True):
    pass_: tuple[Variable, ...] = field(default=(), name="pass")
    set: dict[Variable, str] = {}


class Turns(Struct, frozen=True):
    """The hooks by which an agent signals its turns, and the form of the answers that it understands."""

    signals_start: bool = False
    env: dict[Variable, str] = {}
    home: HomeSettings = {}
    etc: HomeSettings = {}  # settings below /etc, which keep a repository's own from turning the hooks off
    files: dict[HomePath, str] = {}  # whole files, such as a plugin
    format: Literal["json", "lines"] = "json"
    to_person: dict[str, Any] = {}  # the fields of an answer that shows ${text} to the person
    to_agent: dict[str, Any] = {}  # those that make the model go on with ${text}

    @property
    def tells_person(self) -> bool:
        return bool(self.to_person)

    @property
    def tells_agent(self) -> bool:
        return bool(self.to_agent)


class Carry(Struct, frozen=True):
    """One of the user's own settings files, and what is carried from it. A key is dotted, and `*` is any one name."""

    file: HomePath  # its last name may hold wildcards
    keys: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()  # keys that name a command, such as that of a status line
    servers: tuple[str, ...] = ()  # keys that hold MCP servers by their names
    outside: tuple[str, ...] = ()  # keys that choose a provider. They take effect outside, so no note names them
    unasked: dict[str, str] = {}  # each value that would bring a prompt, and what takes its place
    is_whole: bool = field(default=False, name="whole")  # it holds only one kind of setting, and has no keys to list
    is_state: bool = field(default=False, name="state")  # its other keys are no settings, so no note names them
    statements: Annotated[str, _check_regex] = ""  # for a file of code, what a statement must match to be carried


class Profile(Struct, frozen=True):
    version: Literal[1]
    packages: tuple[str, ...] = ()  # its names for npx, uvx and the like
    endpoints: tuple[Endpoint, ...] = ()
    provider: ProviderChoice | None = None
    headers_env: Variable | None = None  # the variable with more headers for the model, which are added outside
    login: Login | None = None
    quiet_hosts: Hosts = ()  # hosts that it tries at every start, whatever its settings
    env: AgentEnv = AgentEnv()
    home: HomeSettings = {}
    etc: HomeSettings = {}  # settings below /etc, which outrank those of a repository
    folder: HomePath | None = None  # the user's own folder for the agent, whose scripts carried commands may run
    carry: tuple[Carry, ...] = ()
    server_keys: tuple[str, ...] = ()  # what is carried of an MCP server
    instructions: HomePath | None = None  # a file of instructions that it always reads
    instructions_env: Variable | None = None  # the variable that names that file, if the agent needs one
    share: tuple[HomePath, ...] = ()  # more paths from the user's home, mounted read-only
    sessions: tuple[HomePath, ...] = ()  # folders that hold conversations and no settings
    sessions_by_cwd: bool = False  # those hold one folder for each working folder, named after its path
    resume_hint: str = ""  # how to go on with a conversation where each run has another working folder
    resume: tuple[str, ...] = ()  # the arguments that go on with the latest conversation
    headless: tuple[str, ...] = ()  # the options and subcommands with which it opens no interactive screen
    turns: Turns | None = None
    discard: Patterns = ()
    inserts: dict[str, str] = {}  # a file's name, and text that the agent adds to it unasked
    unchanged_hint: str = "read its last message, and check that its arguments let it write"


class Agent(Struct, frozen=True):
    name: str
    profile: Profile


NO_AGENT = Agent("none", Profile(1))


def find_agent(policy: Policy, argv: Sequence[str], environ: Mapping[str, str]) -> Agent:
    choice = policy.agent.value
    if choice == "none":
        return NO_AGENT
    files = profile_files(environ)
    if choice == "auto":
        return _recognise(argv, files)
    if choice not in files:
        problem = f"{policy.agent.source}: agent: there is no profile '{choice}'"
        raise PolicyError(problem, suggest(choice, ["auto", "none", *sorted(files)]))
    return load_agent(choice, files)


def load_agent(name: str, files: Mapping[str, str]) -> Agent:
    return Agent(name, read_document(read_file(files[name]), files[name], Profile)[0])


def profile_files(environ: Mapping[str, str]) -> dict[str, str]:
    return shipped_files() | own_files(environ)


def own_files(environ: Mapping[str, str]) -> dict[str, str]:
    return _files_in(f"{config_folder(environ)}/agents")


def shipped_files() -> dict[str, str]:
    return _files_in(f"{os.path.dirname(__file__)}/profiles")


def _files_in(folder: str) -> dict[str, str]:
    files = os.listdir(folder) if os.path.isdir(folder) else ()
    return {file.removesuffix(".yaml"): os.path.join(folder, file) for file in files if file.endswith(".yaml")}


def expand(value: Any, variables: Mapping[str, str]) -> Any:
    """Replace each known `${name}` in the value, including in the keys of dictionaries."""
    if isinstance(value, dict):
        return {expand(key, variables): expand(item, variables) for key, item in value.items()}
    if isinstance(value, tuple):
        return [expand(item, variables) for item in value]
    if isinstance(value, str):
        return re.sub(r"\$\{(\w+)\}", lambda found: variables.get(found[1], found[0]), value)
    return value


def login_path(state: str, agent: Agent) -> str:
    return f"{state}/logins/{agent.name}.json"


def unchanged_notes(agent: Agent, argv: Sequence[str]) -> tuple[str, ...]:
    """Return the notes for a run that changed nothing. Agents exit with 0 even when they were not allowed to write."""
    if agent is NO_AGENT or needs_no_model(argv):
        return ()
    return (f"{agent.name} changed nothing: {agent.profile.unchanged_hint}",)


def without_agent_inserts(agent: Agent, change_set: ChangeSet, repo: str, files: str) -> ChangeSet:
    """Leave out each file whose whole change is text that the agent adds unasked. `files` holds what the run wrote."""
    inserts = agent.profile.inserts
    if not inserts:
        return change_set
    with Tree(repo) as before, Tree(files) as after:
        dropped = {
            change.path
            for change in change_set.changes
            if (text := inserts.get(name_of(change.path))) and _only_adds(change, text, before, after)
        }
    return replace(
        change_set,
        changes=tuple(change for change in change_set.changes if change.path not in dropped),
        touches=tuple(touch for touch in change_set.touches if touch.path not in dropped),
    )


def needs_no_model(argv: Sequence[str]) -> bool:
    return not _NEEDS_NO_MODEL.isdisjoint(argv[1:]) or list(argv[1:2]) == ["help"]


def runner_registry(text: str) -> str | None:
    """Return the preset of the registry from which a runner such as npx in the text fetches its package."""
    runner = re.search(rf"(?<![\w.-])({'|'.join(_RUNNERS)})(?!\S)", text)
    return runner and ("@pypi" if runner[1].startswith(("uv", "pipx")) else "@npm")


def _recognise(argv: Sequence[str], files: Mapping[str, str]) -> Agent:
    words = [os.path.basename(argv[0]), *argv[1:]]
    package = _package(words)
    name = package or words[0]
    if name in files:
        return load_agent(name, files)
    agents = (load_agent(name, files) for name in sorted(files) if package)
    return next((agent for agent in agents if package in agent.profile.packages), NO_AGENT)


def _package(words: list[str]) -> str | None:
    """Return the package that a runner such as npx is asked to run, without its version."""
    for runner in map(str.split, _RUNNERS):
        if words[: len(runner)] == runner:
            rest = iter(words[len(runner) :])
            for word in rest:
                if word in _OPTIONS_WITH_VALUE or (word == "-p" and runner[0].startswith("uv")):
                    next(rest, None)
                elif named := re.match(r"(?:--(?:package|from|spec)=)?(@?\w[\w./-]*)", word):
                    return named[1]
    return None


def _only_adds(change: Change, text: str, before: Tree, after: Tree) -> bool:
    if change.before and change.after and change.before.mode == change.after.mode:
        with log.best_effort(f"compare the versions of {change.path}"):
            old, new = before.read(change.path, _MAX_BYTES), after.read(change.path, _MAX_BYTES)
            if old is not None and new is not None and text.encode() in new:
                return _is_same(new.replace(text.encode(), b"", 1), old)
    return False


def _is_same(new: bytes, old: bytes) -> bool:
    """Compare two files. An agent may lay out a JSON file afresh as it adds to it."""
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(new)) == json.dumps(json.loads(old))
    return new.strip() == old.strip()
