"""The host's toolchains, package caches and listed mounts, for one run."""

import os
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import is_within, is_within_any
from sandboxrun.linux.mounts import Link, Mount, Overlay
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
_LOCATORS = (
    "JAVA_HOME", "GOROOT", "GOTOOLCHAIN", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "PYENV_ROOT", "PYENV_VERSION",
    "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON_INSTALL_DIR", "ASDF_DATA_DIR",
)  # fmt: skip
# npm never frees a connection that the proxy refused, so it would hang once its pool is used up.
_NPM_WITHOUT_REGISTRY = {
    "npm_config_maxsockets": "9999",
    "npm_config_audit": "false",
    "npm_config_update_notifier": "false",
}
_GO_DOWNLOADS = "/run/sandboxrun/go-modules"


class Tools(Struct, frozen=True):
    mounts: list[Mount]
    variables: dict[str, str]
    overlays: tuple[Overlay, ...] = ()


def gather_tools(
    job: Job, repository: Repository, run: RunFolder, home: str, private: Iterable[str], *, use_overlays: bool
) -> Tools:
    """`home` is the private home's path inside. `private` are real paths that no mount may show."""
    environ, view = job.environ, _empty_view(job, repository.path, run)
    show_toolchains(view, job.program, environ)
    for folder in repository.survey.virtualenvs:
        show_base_interpreter(view, f"{view.repo}/{folder}")
    caches = find_caches(view, environ)
    listed = {
        path: real
        for path, real in _listed_mounts(repository.policy, view, environ)
        if real not in repository.survey.outside
    }
    variables = {name: environ[name] for name in _LOCATORS if environ.get(name)}
    variables["UV_LINK_MODE"] = "copy"  # its cache and the workspace are different mounts
    if not _reaches_npm(repository.policy, job.network):
        variables |= _NPM_WITHOUT_REGISTRY
    mounts: list[Mount] = [
        Link(text, target)
        for path, text in view.links.items()
        if not (
            is_system(path)
            or is_within(home, path)
            or path == "/tmp"
            or is_within_any(path, "/etc/alternatives", *view.shown)
        )
        for target in _places(path, view, home)
    ]
    if not (view.shown or caches or listed):
        return Tools(mounts, variables)

    from sandboxrun.fs.paths import outermost
    from sandboxrun.sandbox.toolchains.mounting import Mounter

    _keep_private(view, listed.values(), caches.values(), set(private))
    mounter = Mounter(view, [*listed.values(), *caches.values()], run.scratch if use_overlays else None)
    shown = {target: real for real in outermost(view.shown) for target in _places(real, view, home)}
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
    return Tools(mounts, variables, mounter.overlays)


def missing_note(job: Job, repo: str, run: RunFolder, failed: Iterable[str]) -> str | None:
    """For the summary, from the absolute paths that the command tried to start and did not find."""
    from sandboxrun.sandbox.toolchains.view import mounts_hint

    return mounts_hint(_empty_view(job, repo, run), failed)


def _reaches_npm(policy: Policy, network: NetworkPlan | None) -> bool:
    settings = {name.lower(): rule.value for name, rule in policy.env.set.items()}
    scheme, _, rest = settings.get("npm_config_registry", "https://registry.npmjs.org").partition("://")
    try:
        registry = parse_destination(rest.partition("/")[0], 80 if scheme == "http" else 443)
    except ValueError:
        return False
    return bool(network and permit_for(network, registry))


def _empty_view(job: Job, repo: str, run: RunFolder) -> VisibleTools:
    return VisibleTools(os.path.realpath(home_folder(job.environ)), repo, os.path.realpath(run.state))


def _places(real: str, view: VisibleTools, home: str) -> set[str]:
    """Where HOME is a link, what is in it goes by two names."""
    is_at_home = view.home != "/" and is_within(real, view.home) and os.path.realpath(home) == view.home
    return {real, home + real.removeprefix(view.home)} if is_at_home else {real}


def _keep_private(view: VisibleTools, listed: Iterable[str], caches: Iterable[str], private: set[str]) -> None:
    """A listed folder is shown whole, but for the credentials at its top. One that is itself listed is shown."""
    folders = set(listed)
    view.hidden = {
        path
        for path in view.hidden
        if may_hold_credentials(os.path.basename(path)) or not is_within_any(path, *folders)
    }
    view.hidden.update(f"{folder}/{name}" for folder in folders for name in names_in(folder) if is_secret_name(name))
    view.shown = {path for path in view.shown if not is_within_any(path, *private)}
    view.hidden.update(path for path in private if is_within_any(path, *view.shown, *folders, *caches))


def _listed_mounts(policy: Policy, view: VisibleTools, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The path inside, and the real one."""
    home = home_folder(environ)
    for rule in policy.mounts:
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
        yield path, real
