"""The mounts and the environment that a sandbox is given."""

import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache

from sandboxrun.fs.host import head, login_name
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind, Mount, Text
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox import root
from sandboxrun.sandbox.backends import SandboxPlan
from sandboxrun.sandbox.folders import workspace_calls
from sandboxrun.sandbox.home import Home, clear_mount_points
from sandboxrun.sandbox.job import Job
from sandboxrun.sandbox.outside import parent_mount
from sandboxrun.sandbox.programs import EXEC_CALLS
from sandboxrun.sandbox.toolchains.settings import with_options
from sandboxrun.sandbox.toolchains.tools import READ_ONLY_CACHES, Tools, empty_view
from sandboxrun.sandbox.trust import Trust, plan_trust
from sandboxrun.secrets.variables import is_secret_variable
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository

_ALWAYS_PASSED = frozenset(
    """
    PATH TERM COLORTERM NO_COLOR FORCE_COLOR TZ LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_MESSAGES LC_MONETARY
    LC_NUMERIC LC_TIME
    """.split()  # noqa: SIM905
)
_NODE_PRELOAD = f"{RUNTIME_FOLDER}/proxy.cjs"
_MAX_BYTES = 1 << 23
_SSH_HINT = (
    "sandboxrun: ssh remotes cannot be reached from the sandbox, which has no keys. For GitHub, run outside:"
    " sandboxrun allow credential github. Otherwise use the https:// URL and allow its host, or fetch and push outside"
)


def plan_sandbox(
    job: Job, repository: Repository, run: RunFolder, home: Home, workspace: Workspace, git_mounts: Sequence[Mount]
) -> SandboxPlan:
    view = empty_view(job, repository.path, run)
    private = [run.state, f"{view.config}/grants", *repository.survey.outside, *view.private]
    trusting = (name for toolchain in view.toolchains for name in toolchain.env.certificates)
    trust = plan_trust(job.environ, trusting, job.network.authority if job.network else "")
    tools = Tools(view, job, repository, home, _placeholders(job, repository.path, home, trust))
    tools.gather(run, workspace, private)
    inside = tools.variables | _environment(job, repository, run, home)
    files, environment = _client_settings(job.environ, inside, trust)
    environment = with_options(view.toolchains, home, environment, tools.values)
    etc = (name for toolchain in view.toolchains for name in toolchain.etc)
    shown = [*root.system_mounts(login_name(), home.inside, etc), *home.mounts]
    masks = root.masks(shown, [repository.path, *private])
    writable = [Bind(home.folder, home.inside, True), Bind(workspace.view, repository.path, True)]
    if home.is_mounted and not job.is_throwaway:  # without mounts, the parent cannot be written at all
        shown = [*parent_mount(repository.path, home.inside, run), *shown]
    mounts = root.in_mount_order([*shown, *tools.mounts, *files, *masks, *writable, *workspace.mounts, *git_mounts])
    clear_mount_points(home.folder, home.inside, mounts)
    exec_calls = EXEC_CALLS if repository.policy.audit.programs.value else ()
    return SandboxPlan(
        argv=job.argv,
        cwd=job.cwd,
        environment=environment | (job.network.variables if job.network else {}),
        mounts=mounts,
        streams=job.streams,
        overlays=workspace.overlays + tools.overlays,
        ports=(*(job.network.ports if job.network else ()), *filter(None, [job.turn_port])),
        intercepted_calls=(*exec_calls, *workspace_calls(repository, workspace)),
    )


def passes_variable(policy: Policy, name: str, value: str, hidden_names: Callable[[], Container[str]]) -> bool:
    """Decide whether the command gets one of our variables. `hidden_names` lists those that hidden env files define."""
    if name in _ALWAYS_PASSED or name == "SANDBOXRUN_LEDGER":  # whoever has the ledger can lift quotas and lockdown
        return name in _ALWAYS_PASSED
    if not all(any(matches_wildcards(rule.value, name) for rule in allow.rules) for allow in policy.env.pass_):
        return False
    if name in policy.env.pass_[0].values:
        return True
    has_login = re.search(r"://[^/\s]*@", value)
    return not (is_secret_variable(name) or name in policy.secret_variables or has_login or name in hidden_names())


def _environment(job: Job, repository: Repository, run: RunFolder, home: Home) -> dict[str, str]:
    policy = repository.policy
    hidden_names = cache(lambda: {entry.name for entry in repository.env_entries()})
    ours = {"HOME": home.inside, "USER": login_name(), "LOGNAME": login_name(), "SANDBOXRUN_RUN": run.id}
    defaults = {"PATH": os.defpath, "SHELL": "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"}
    passed = {name: value for name, value in job.environ.items() if passes_variable(policy, name, value, hidden_names)}
    return home.variables | ours | defaults | passed | {name: rule.value for name, rule in policy.env.set.items()}


def _placeholders(job: Job, repo: str, home: Home, trust: Trust) -> dict[str, str]:
    """Return this run's values for the placeholders in toolchain profiles. What uses a missing one is left out."""
    values = {"home": home.inside, "repo": repo, "caches": READ_ONLY_CACHES}
    values["tmp"] = "/tmp" if home.is_mounted else root.TEMPORARY
    if job.network:
        values |= {"proxy_host": "127.0.0.1", "proxy_port": str(job.network.proxy_port)}
    return values | trust.placeholders


def _client_settings(
    environ: Mapping[str, str], inside: Mapping[str, str], trust: Trust
) -> tuple[list[Text], dict[str, str]]:
    """Return the files that set up network clients such as Node and git, and `inside` with their variables added."""
    files = [Text(head(f"{os.path.dirname(__file__)}/node_proxy.cjs", _MAX_BYTES), _NODE_PRELOAD)]
    variables = {"NODE_USE_ENV_PROXY": "1", "GIT_SSH_COMMAND": f"echo '{_SSH_HINT}' >&2; false"}
    variables["GIT_SSH_VARIANT"] = "ssh"  # or git gives up on a port before it runs the command
    files += trust.files
    variables |= trust.variables
    # Our value replaces one that was merely passed on from the host, since a host path would not exist inside.
    chosen = {name: value for name, value in inside.items() if name not in variables or value != environ.get(name)}
    options = f"--require {_NODE_PRELOAD} {inside.get('NODE_OPTIONS', '')}".strip()
    return files, variables | chosen | {"NODE_OPTIONS": options}
