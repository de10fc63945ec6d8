"""What works on this machine, found by trying it, and the narrowest fix for what does not."""

import os
from collections.abc import Iterator

from msgspec import Struct

from sandboxrun.agents.access import login_path
from sandboxrun.agents.profile import load_agent, profile_files
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.programs import on_path, trusted_program
from sandboxrun.pipeline.diagnosis.promise import TRIALS
from sandboxrun.pipeline.diagnosis.scratch import WAYS, Way, scratch
from sandboxrun.pipeline.place import find_repository, refuse_nesting
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.bwrap_host import apparmor_profile
from sandboxrun.sandbox.landlock import DIFFERENCES
from sandboxrun.store.report import Problem
from sandboxrun.store.state import open_state, state_path

_PROTECTED = "the repository, secrets, the home folder, other processes, host sockets and the network"
_UNPROTECTED = "kernel flaws, or what the command sends to a host that the policy allows"
_NOTES = {"bwrap": "the workspace is at the repository's own path, and /tmp is private", "landlock": DIFFERENCES}


class Backend(Struct, frozen=True, kw_only=True):
    isolation: str
    workspace: str
    works: bool
    problem: Problem | None
    protects: str = _PROTECTED
    does_not_protect: str = _UNPROTECTED
    note: str
    not_checked: tuple[str, ...]
    self_test: dict[str, bool]


class FoundAgent(Struct, frozen=True):
    name: str
    installed: bool
    keys: tuple[str, ...]  # the names of the variables that are set
    login: bool


class Checkup(Struct, frozen=True, kw_only=True):
    schema: int = 1
    ok: bool
    system: str
    state: str
    backends: tuple[Backend, ...]  # in the order in which runs prefer them
    agents: tuple[FoundAgent, ...]
    problems: tuple[Problem, ...]
    apparmor_profile: str | None


def examine(caller: Caller, *, self_test: bool) -> Checkup:
    refuse_nesting()
    problems: list[Problem] = []
    state = state_path(caller.environ, caller.cwd)
    try:
        parent = open_state(state)
    except SandboxrunError as error:
        parent = None
        problems.append(Problem(error.message, error.hint))
    path, bwrap = _trusted_path(caller)
    backends = tuple(_try(way, path, parent, self_test=self_test) for way in WAYS)
    if not trusted_program("git", {"PATH": path}, state):
        problems.append(Problem("git is not installed, so commands get no history", "install git"))
    agents = tuple(_agents(caller, state, problems))
    working = {backend.isolation for backend in backends if backend.works}
    system = os.uname()
    return Checkup(
        ok=bool(working) and all(all(backend.self_test.values()) for backend in backends),
        system=f"{system.sysname} {system.release} {system.machine}",
        state=state,
        backends=backends,
        agents=agents,
        problems=tuple(problems),
        apparmor_profile=apparmor_profile(bwrap) if bwrap and "bwrap" not in working else None,
    )


def _trusted_path(caller: Caller) -> tuple[str, str | None]:
    """PATH and its bubblewrap. A scratch run would not know to distrust the programs of the caller's repository."""
    repo = find_repository(caller)
    is_project = not is_within(os.path.realpath(home_folder(caller.environ)), repo) and repo != "/"

    def is_trusted(folder: str) -> bool:
        places = (os.path.realpath(f"{folder}/{name}") for name in ("", "bwrap", "git"))
        return folder.startswith("/") and not (is_project and any(is_within(place, repo) for place in places))

    path = ":".join(filter(is_trusted, caller.environ.get("PATH", os.defpath).split(":")))
    return path, next(on_path("bwrap", {"PATH": path}), None)


def _try(way: Way, path: str, parent: str | None, *, self_test: bool) -> Backend:
    with scratch(way, path, parent) as box:
        report = box.run(":")[0]
    works, problem = report.exit_code == 0, report.error
    if not (works or problem):
        problem = Problem(f"a shell ended with {report.exit_code} inside", "check that /bin/sh works")
    results = {}
    for name, trial in TRIALS.items() if works and self_test else ():
        with scratch(way, path, parent) as box:
            results[name] = trial(box)
    return Backend(
        isolation=way.isolation,
        workspace=way.workspace,
        works=works,
        problem=problem,
        note=_NOTES[way.isolation],
        not_checked=report.not_checked,
        self_test=results,
    )


def _agents(caller: Caller, state: str, problems: list[Problem]) -> Iterator[FoundAgent]:
    environ, files = caller.environ, profile_files(caller.environ)
    for name in sorted(files):
        try:
            agent = load_agent(name, files)
        except SandboxrunError as error:
            problems.append(Problem(error.message, error.hint))
            continue
        known = dict.fromkeys(key for endpoint in agent.profile.endpoints for key in endpoint.keys)
        keys = tuple(key for key in known if environ.get(key, "").strip())
        yield FoundAgent(name, any(on_path(name, environ, caller.cwd)), keys, os.path.exists(login_path(state, agent)))
