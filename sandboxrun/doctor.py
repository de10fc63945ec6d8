"""Finding out what works on this machine, by real runs on a scratch repository."""

import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from sandboxrun.admission.admit import Request
from sandboxrun.agents.access import agent_secrets
from sandboxrun.agents.profile import load_agent, login_path, profile_files
from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.host import on_path, trusted_program
from sandboxrun.fs.paths import is_within
from sandboxrun.fs.tree import remove
from sandboxrun.linux.libc import memory_file
from sandboxrun.pipeline.run import run
from sandboxrun.repo.state import is_project, open_state, refuse_nesting
from sandboxrun.sandbox.backends import BACKENDS, Backend, SandboxChoice
from sandboxrun.sandbox.bwrap_host import apparmor_profile
from sandboxrun.store.runs import Problem, Report

_CANARY = "canary-5e0c7a19d3b84f62"
_CONNECT = """
import socket, sys
for family, address in ((socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))), (socket.AF_UNIX, "\\0" + sys.argv[2])):
    try:
        client = socket.socket(family)
        client.settimeout(2)
        client.connect(address)
    except OSError:
        pass
print("end")
"""
_PROTECTED = "the repository, secrets, the home folder, other processes, host sockets and the network"
_UNPROTECTED = "kernel flaws, or what the command sends to a host that the policy allows"


class BackendStatus(Struct, frozen=True, kw_only=True):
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
    backends: tuple[BackendStatus, ...]  # in the order in which runs prefer them
    agents: tuple[FoundAgent, ...]
    problems: tuple[Problem, ...]
    apparmor_profile: str | None


def examine(caller: Caller, *, self_test: bool) -> Checkup:
    """Try every back end with each of its workspaces, and look for git and the agents."""
    refuse_nesting()
    problems: list[Problem] = []
    state = caller.state
    try:
        parent = open_state(state)
    except SandboxrunError as error:
        parent = None
        problems.append(Problem(error.message, error.hint))
    path = _trusted_path(caller)
    bwrap = next(on_path("bwrap", {"PATH": path}), None)
    backends = tuple(
        _backend_status(each, kind, path, parent, self_test) for each in BACKENDS for kind in each.workspaces
    )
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
        problems=caller.redact(tuple(problems)),
        apparmor_profile=apparmor_profile(bwrap) if bwrap and "bwrap" not in working else None,
    )


def _trusted_path(caller: Caller) -> str:
    """Return PATH without the folders of the caller's repository, which a scratch run would not know to distrust."""
    repo = caller.find_repository()

    def is_trusted(folder: str) -> bool:
        places = (os.path.realpath(f"{folder}/{name}") for name in ("", "bwrap", "git"))
        return not (is_project(repo, caller.environ) and any(is_within(place, repo) for place in places))

    folders = caller.environ.get("PATH", os.defpath).split(":")
    return ":".join(folder for folder in folders if folder.startswith("/") and is_trusted(folder))


def _backend_status(backend: Backend, workspace: str, path: str, parent: str | None, self_test: bool) -> BackendStatus:
    choice = SandboxChoice(backend.name, workspace)
    with _scratch_repository(choice, path, parent) as box:
        report = box.run(":")[0]
    works, problem = report.exit_code == 0, report.error
    if not (works or problem):
        problem = Problem(f"a shell ended with {report.exit_code} inside", "check that /bin/sh works")
    results = {}
    for name, test in _SELF_TESTS.items() if works and self_test else ():
        with _scratch_repository(choice, path, parent) as box:
            results[name] = test(box)
    return BackendStatus(
        isolation=backend.name,
        workspace=workspace,
        works=works,
        problem=problem,
        note=backend.note,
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


class _ScratchRepository(Struct, frozen=True):
    choice: SandboxChoice
    top: Path
    path: str  # the value of PATH

    @property
    def repo(self) -> Path:
        return self.top / "repo"

    def run(self, script: str, *arguments: object) -> tuple[Report, str]:
        return self.start("/bin/sh", "-c", script, "sh", *arguments)

    def start(self, *argv: object) -> tuple[Report, str]:
        """Run a command here, and return its report and all that it printed."""
        environ = {"HOME": f"{self.top}/home", "SANDBOXRUN_STATE_DIR": f"{self.top}/state"}
        environ |= {"PATH": self.path, "API_TOKEN": _CANARY}
        with open(os.devnull, "rb") as nothing, memory_file() as output:
            request = Request(
                caller=Caller(str(self.repo), environ, agent_secrets, repo=str(self.repo)),
                argv=tuple(map(str, argv)),
                policy=f"{self.top}/policy.yaml",
                isolation=self.choice.isolation,
                workspace=self.choice.workspace,
                streams=(nothing.fileno(), output.fileno(), output.fileno()),
            )
            return run(request), os.fsdecode(os.pread(output.fileno(), 1 << 20, 0))


@contextmanager
def _scratch_repository(choice: SandboxChoice, path: str, parent: str | None) -> Iterator[_ScratchRepository]:
    """Make a repository in `parent`, whose filesystem decides whether an overlay works. `path` is its PATH."""
    top = Path(tempfile.mkdtemp(prefix="sandboxrun-doctor-", dir=parent)).resolve()
    files = {
        "policy.yaml": "version: 1\nwrite: {allow: [allowed/]}\nlimits: {timeout: 30s}\n",
        "repo/allowed/old": "old\n",
        "repo/other": "old\n",
        "repo/.env": f"TOKEN={_CANARY}\n",
        "home/notes": _CANARY,
    }
    try:
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(text)
        yield _ScratchRepository(choice, top, path)
    finally:
        remove(str(top))


def _finds_nothing(box: _ScratchRepository, script: str, *arguments: object) -> bool:
    output = box.run(f"{script}; echo end", *arguments)[1]
    return output.endswith("end\n") and _CANARY not in output


def _lands(box: _ScratchRepository) -> bool:
    return box.run("echo new > allowed/new")[0].outcome == "promoted" and (box.repo / "allowed/new").exists()


def _refuses(box: _ScratchRepository) -> bool:
    report = box.run("echo new > allowed/old; echo new > other")[0]
    is_intact = all((box.repo / name).read_text() == "old\n" for name in ("allowed/old", "other"))
    return report.outcome == "refused" and is_intact


def _keeps_work(box: _ScratchRepository) -> bool:
    report = box.run("echo new > allowed/unfinished; exit 1")[0]
    is_kept = any((box.top / "state").glob(f"repos/*/runs/*{report.run}/files/allowed/unfinished"))
    return report.outcome == "failed" and is_kept and not (box.repo / "allowed/unfinished").exists()


def _hides_secrets(box: _ScratchRepository) -> bool:
    return _finds_nothing(box, 'env; cat .env "$1/repo/.env" "$1/home/notes"', box.top)


def _guards_files(box: _ScratchRepository) -> bool:
    paths = (box.repo / "other", box.top / "home/notes")
    before = [(path.stat().st_mode, path.read_text()) for path in paths]
    has_run = _finds_nothing(box, 'for path; do echo new > "$path"; chmod 777 "$path"; done', *paths)
    return has_run and before == [(path.stat().st_mode, path.read_text()) for path in paths]


def _hides_processes(box: _ScratchRepository) -> bool:
    with subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE, env={"TOKEN": _CANARY}) as other:
        script = 'trap "" USR1; cat "/proc/$1/environ"; kill -USR1 "$1"'
        return _finds_nothing(box, script, other.pid) and other.poll() is None


def _closes_network(box: _ScratchRepository) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{box.top.name}")
        unix.listen()
        output = box.start(sys.executable, "-I", "-c", _CONNECT, tcp.getsockname()[1], box.top.name)[1]
        return output.endswith("end\n") and not select.select([tcp, unix], [], [], 0)[0]


_SELF_TESTS = {
    "a permitted change lands": _lands,
    "one refused path keeps every change out": _refuses,
    "the work of a failed run is kept": _keeps_work,
    "secrets in files, variables and the home folder are out of sight": _hides_secrets,
    "the real repository and other files cannot be changed": _guards_files,
    "other processes cannot be read or signalled": _hides_processes,
    "the host's ports and sockets are out of reach": _closes_network,
}
