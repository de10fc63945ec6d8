"""The host's toolchains, package caches and listed mounts, for one run."""

import os
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import is_within, is_within_any, outermost
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Link, Mount, Overlay
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.policy.grants import mount_fault
from sandboxrun.policy.hosts import parse_destination
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import Location, RunFolder, config_folder, home_folder
from sandboxrun.sandbox.home import Home
from sandboxrun.sandbox.job import Job
from sandboxrun.sandbox.toolchains.installs import (
    HostCache,
    find_caches,
    show_base_interpreter,
    show_profile_folders,
    show_toolchains,
)
from sandboxrun.sandbox.toolchains.profile import load_toolchains, secret_paths
from sandboxrun.sandbox.toolchains.settings import (
    emptied_settings,
    expanded,
    is_in_use,
    toolchain_variables,
    write_settings,
)
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system
from sandboxrun.secrets.files import credential_files, is_secret_name, may_hold_credentials
from sandboxrun.workspace.overlay import Workspace
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.network.destinations import permit_for
lazy from sandboxrun.sandbox.toolchains.credentials import find_credentials
lazy from sandboxrun.sandbox.toolchains.linking import link_files
lazy from sandboxrun.sandbox.toolchains.mounting import Mounter
lazy from sandboxrun.workspace.relocation import relocate_files

READ_ONLY_CACHES = f"{RUNTIME_FOLDER}/caches"
# npm never frees a connection that the proxy refused, so it would hang once its pool is used up.
_NPM_WITHOUT_REGISTRY = {
    "npm_config_maxsockets": "9999",
    "npm_config_audit": "false",
    "npm_config_update_notifier": "false",
}


class Tools(Struct):
    """What shows the host's tools to one run."""

    view: VisibleTools
    job: Job
    repository: Repository
    home: Home
    values: Mapping[str, str]  # of the placeholders in profiles
    mounts: list[Mount] = []
    variables: dict[str, str] = {}
    overlays: tuple[Overlay, ...] = ()

    def gather(self, run: RunFolder, workspace: Workspace, private: Iterable[str]) -> None:
        """Collect the mounts and variables, and write settings into the home. No mount shows a `private` real path."""
        view, job, survey, home = self.view, self.job, self.repository.survey, self.home.inside
        show_toolchains(view, job.program, job.environ)
        moved = show_profile_folders(view, job.environ)
        for folder in survey.virtualenvs:
            show_base_interpreter(view, f"{view.repo}/{folder}")
        caches = list(find_caches(view, job.environ))
        listed = dict(_listed_mounts(self.repository, view, job.environ, home))
        self.variables |= toolchain_variables(view.toolchains, job.environ, self.values)
        if not _reaches_npm(self.repository.policy, job.network):
            self.variables |= _NPM_WITHOUT_REGISTRY
        write_settings(view, job, survey, self.home, self.values)
        for path, text in view.links.items():
            is_shown = is_system(path) or is_within_any(path, "/etc/alternatives", *view.shown)
            if not (is_shown or is_within(home, path) or path == "/tmp"):
                self.mounts += (Link(text, target) for target in _paths_inside(path, view, home))
        self.mounts += (Link(real, f"{home}/{place}") for place, real in moved.items())
        if view.shown or caches or listed:
            self._mount(caches, listed, set(private), run.scratch if workspace.overlays else None)
        if caches and workspace.kind == "copy":
            self._rename_caches(caches, workspace)
        if not self.home.is_mounted:
            self.mounts += emptied_settings(view.toolchains, workspace.view)

    def _mount(self, caches: list[HostCache], listed: dict[str, str], private: set[str], scratch: str | None) -> None:
        view, home = self.view, self.home.inside
        caches = [cache for cache in caches if not is_within_any(cache.real, *private)]
        places = {cache.place: cache.real for cache in caches}
        _keep_private(view, listed.values(), places.values(), private)
        view.hidden |= set(find_credentials(view, places))
        mounter = Mounter(view, [*listed.values(), *places.values()], scratch, has_mounts=self.home.is_mounted)
        shown = {target: real for real in outermost(view.shown) for target in _paths_inside(real, view, home)}
        for target, real in (shown | listed).items():
            self.mounts += mounter.read_only(real, target)
        for cache in caches:
            target = f"{home}/{cache.place}"
            if is_within_any(target, *shown, *listed) and not os.path.isdir(target):
                continue
            if bind := mounter.writable(cache.real, target):
                self.mounts.append(bind)
            else:
                self._share_read_only(cache, mounter)
        self.overlays = tuple(mounter.overlays.values())

    def _share_read_only(self, cache: HostCache, mounter: Mounter) -> None:
        rules, target = cache.rules.without_overlay, f"{READ_ONLY_CACHES}/{cache.place}"
        if not (rules and is_in_use(cache.toolchain, self.job, self.repository.survey)):
            return
        for part in [f"/{folder}" for folder in rules.folders] or [""]:
            if os.path.isdir(real := cache.real + part) and os.path.realpath(real) == real:
                self.mounts += mounter.read_only(real, target + part)
                self.variables |= expanded(rules.env, self.values)
                if rules.link:
                    shown_at = target if self.home.is_mounted else cache.real
                    link_files(cache, part, shown_at, self.home.folder, self.view)

    def _rename_caches(self, caches: list[HostCache], workspace: Workspace) -> None:
        """Make the files of a copy that record where a cache is, by a full or a relative path, name the private one."""
        repo = self.repository.path
        for cache in caches:
            target, start = f"{self.home.inside}/{cache.place}", repo if self.home.is_mounted else workspace.view
            moves = {cache.real: target, os.path.relpath(cache.real, repo): os.path.relpath(target, start)}
            workspace.altered.update(relocate_files(self.repository, workspace.files, cache.rules.named_in, moves))


def empty_view(job: Job, repo: str, run: RunFolder) -> VisibleTools:
    home, state = os.path.realpath(home_folder(job.environ)), os.path.realpath(run.state)
    toolchains = load_toolchains(job.environ, state)
    private = (*credential_files(home), *secret_paths(toolchains, home, job.environ))
    config = os.path.realpath(config_folder(job.environ))
    policy_file = job.network.policy_file if job.network else None
    return VisibleTools(home, repo, state, toolchains, frozenset(private), config, policy_file)


def _reaches_npm(policy: Policy, network: NetworkPlan | None) -> bool:
    if not (network and (any(network.allow) or network.gateways or network.forwards)):
        return False
    settings = {name.lower(): rule.value for name, rule in policy.env.set.items()}
    scheme, _, rest = settings.get("npm_config_registry", "https://registry.npmjs.org").partition("://")
    try:
        registry = parse_destination(rest.partition("/")[0], 80 if scheme == "http" else 443)
    except ValueError:
        return False
    return permit_for(network, registry) is not None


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


def _listed_mounts(
    repository: Repository, view: VisibleTools, environ: Mapping[str, str], inside: str
) -> Iterator[tuple[str, str]]:
    """Yield the path inside and the real path of each entry under `mounts` in the policy."""
    home = home_folder(environ)
    for rule in repository.policy.mounts:
        path = os.path.normpath(home + rule.value[1:] if rule.value.startswith("~") else rule.value)
        if fault := mount_fault(path, Location(view.repo, view.state), environ):
            raise PolicyError(f"{rule.source}: mounts: {rule.value}: {fault[0]}", fault[1])
        if (real := os.path.realpath(path)) in repository.survey.outside:
            continue
        entry = f"{os.path.realpath(os.path.dirname(path))}/{os.path.basename(path)}"
        if entry != real and entry in view.hidden and view.follow(path):
            view.hidden.remove(entry)  # a read-only folder has no room for a mount, so it shows its own link
            yield from ((target, real) for target in _paths_inside(real, view, inside))
        else:
            yield path, real
