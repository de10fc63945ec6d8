"""The host's toolchains, package caches and listed mounts, for one run."""

import os
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import is_within, is_within_any, outermost
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Link, Mount, Overlay
from sandboxrun.network.destinations import permit_for
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.policy.hosts import parse_destination
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import RunFolder, home_folder
from sandboxrun.sandbox.job import Job
from sandboxrun.sandbox.toolchains.installs import GO_MODULES, find_caches, show_base_interpreter, show_toolchains
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system
from sandboxrun.secrets.files import is_secret_name, may_hold_credentials
from sandboxrun.workspace.repository import Repository

# These say which install to use, or where it is.
_INSTALL_VARIABLES = (
    "JAVA_HOME", "GOROOT", "GOTOOLCHAIN", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "PYENV_ROOT", "PYENV_VERSION",
    "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON_INSTALL_DIR", "ASDF_DATA_DIR",
)  # fmt: skip
# npm never frees a connection that the proxy refused, so it would hang once its pool is used up.
_NPM_WITHOUT_REGISTRY = {
    "npm_config_maxsockets": "9999",
    "npm_config_audit": "false",
    "npm_config_update_notifier": "false",
}
_GO_DOWNLOADS = f"{RUNTIME_FOLDER}/go-modules"


class Tools(Struct, frozen=True):
    mounts: list[Mount]
    variables: dict[str, str]
    overlays: tuple[Overlay, ...] = ()


def gather_tools(
    job: Job, repository: Repository, run: RunFolder, home: str, private: Iterable[str], *, use_overlays: bool
) -> Tools:
    """Return what shows the host's tools, given the home's path inside. No mount shows a `private` real path."""
    environ, view = job.environ, empty_view(job, repository.path, run)
    show_toolchains(view, job.program, environ)
    for folder in repository.survey.virtualenvs:
        show_base_interpreter(view, f"{view.repo}/{folder}")
    caches = find_caches(view, environ)
    listed = dict(_listed_mounts(repository, view, environ))
    variables = {name: environ[name] for name in _INSTALL_VARIABLES if environ.get(name)}
    variables["UV_LINK_MODE"] = "copy"  # its cache and the workspace are different mounts
    if not _reaches_npm(repository.policy, job.network):
        variables |= _NPM_WITHOUT_REGISTRY
    mounts: list[Mount] = []
    for path, text in view.links.items():
        is_shown = is_system(path) or is_within_any(path, "/etc/alternatives", *view.shown)
        if not (is_shown or is_within(home, path) or path == "/tmp"):
            mounts += (Link(text, target) for target in _paths_inside(path, view, home))
    if not (view.shown or caches or listed):
        return Tools(mounts, variables)

    from sandboxrun.sandbox.toolchains.credentials import find_credentials
    from sandboxrun.sandbox.toolchains.mounting import Mounter

    _keep_private(view, listed.values(), caches.values(), set(private))
    view.hidden |= set(find_credentials(view, caches))
    mounter = Mounter(view, [*listed.values(), *caches.values()], run.scratch if use_overlays else None)
    shown = {target: real for real in outermost(view.shown) for target in _paths_inside(real, view, home)}
    for target, real in (shown | listed).items():
        mounts += mounter.read_only(real, target)
    for place, real in caches.items():
        target = f"{home}/{place}"
        if is_within_any(target, *shown, *listed) and not os.path.isdir(target):
            continue
        if bind := mounter.writable(real, target):
            mounts.append(bind)
        elif place == GO_MODULES and os.path.isdir(f"{real}/cache/download"):
            mounts += mounter.read_only(f"{real}/cache/download", _GO_DOWNLOADS)
            variables["GOPROXY"] = f"file://{_GO_DOWNLOADS},https://proxy.golang.org,direct"
    return Tools(mounts, variables, tuple(mounter.overlays.values()))


def empty_view(job: Job, repo: str, run: RunFolder) -> VisibleTools:
    return VisibleTools(os.path.realpath(home_folder(job.environ)), repo, os.path.realpath(run.state))


def _reaches_npm(policy: Policy, network: NetworkPlan | None) -> bool:
    settings = {name.lower(): rule.value for name, rule in policy.env.set.items()}
    scheme, _, rest = settings.get("npm_config_registry", "https://registry.npmjs.org").partition("://")
    try:
        registry = parse_destination(rest.partition("/")[0], 80 if scheme == "http" else 443)
    except ValueError:
        return False
    return bool(network and permit_for(network, registry))


def _paths_inside(real: str, view: VisibleTools, home: str) -> set[str]:
    """Return the paths at which to show a real path. There are two if it lies in a HOME that is a link."""
    is_at_home = view.home != "/" and is_within(real, view.home) and os.path.realpath(home) == view.home
    return {real, home + real.removeprefix(view.home)} if is_at_home else {real}


def _keep_private(view: VisibleTools, listed: Iterable[str], caches: Iterable[str], private: set[str]) -> None:
    """Hide the private paths, and the credentials at the top of each listed folder unless they are listed too."""
    folders = set(listed)
    view.hidden = {
        path
        for path in view.hidden
        if may_hold_credentials(os.path.basename(path)) or not is_within_any(path, *folders)
    }
    view.hidden.update(f"{folder}/{name}" for folder in folders for name in names_in(folder) if is_secret_name(name))
    view.shown = {path for path in view.shown if not is_within_any(path, *private)}
    view.hidden.update(path for path in private if is_within_any(path, *view.shown, *folders, *caches))


def _listed_mounts(repository: Repository, view: VisibleTools, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the path inside and the real path of each entry under `mounts` in the policy."""
    home = home_folder(environ)
    for rule in repository.policy.mounts:
        path = os.path.normpath(home + rule.value[1:] if rule.value.startswith("~") else rule.value)
        real, where = os.path.realpath(path), f"{rule.source}: mounts: {rule.value}"
        if not os.path.exists(path):
            raise PolicyError(f"{where} does not exist", "create it, or remove that line")
        if is_within_any(real, view.repo, view.state, "/proc", "/dev"):
            raise PolicyError(f"{where} is in the repository, the state folder, /proc or /dev", "remove that line")
        if real == "/" or is_within(os.path.realpath(home), real):
            raise PolicyError(f"{where} holds your whole home folder", "list only the folders that the command needs")
        if not (os.path.isfile(real) or os.path.isdir(real)):
            raise PolicyError(f"{where} is a socket, FIFO or device", "reach a service through network.forward")
        if real not in repository.survey.outside:
            yield path, real
