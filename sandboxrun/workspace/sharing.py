"""Choosing the installed packages that a copy workspace links to, read-only, instead of copying them."""

import os
from collections.abc import Iterator

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs.paths import ancestors, is_within, is_within_any, join, name_of, outermost, parent_of, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind, Mount, Tmpfs
from sandboxrun.repo.git import nearest_checkout
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

# Laid out like the repository, because Node looks for a package's dependencies in the folders above its real path.
SHARED = f"{RUNTIME_FOLDER}/shared"
_NODE = "node_modules"
_MIN_ENTRIES = 2000  # fewer than this are simply copied
_MAX_MASKS = 200  # each is a mount
_MAX_MANIFEST_BYTES = 1 << 20


class Sharing(Struct, frozen=True):
    packages: list[str] = []  # each becomes a link to the same path below SHARED
    mounts: tuple[Mount, ...] = ()
    stores: tuple[str, ...] = ()  # the shared node_modules and site-packages folders


def plan_sharing(repository: Repository) -> Sharing:
    survey = repository.survey
    stores = [folder for folder in survey.folders if folder.endswith((_NODE, "site-packages"))]
    stores = [folder for folder in stores if _is_store(survey, folder)]
    if not _is_large(survey, stores):
        return Sharing()
    all_private = outermost(survey.private | survey.masked)
    packages: list[str] = []
    mounts: list[Mount] = []
    copied: list[str] = []
    for store in stores:
        private = [path for path in all_private if is_within(path, store)]
        # A link cannot be masked, because the mount would land on its target.
        can_mask = len(private) <= _MAX_MASKS and not any(os.path.islink(f"{survey.repo}/{p}") for p in private)
        needs_a_copied_one = store.endswith(_NODE) and any(is_within(store, parent_of(other)) for other in copied)
        # Even with nothing to do, `pnpm install` rewrites the scripts in packages and sets the modes of their programs.
        is_rewritten = f"{store}/.pnpm" in survey.folders
        if needs_a_copied_one or is_rewritten or not can_mask or not _is_disposable(repository, store):
            copied.append(store)
            continue
        holders = {*private, *(folder for path in private for folder in ancestors(path))}
        packages += _self_contained(survey, store, [p for p in _packages(survey, store) if p not in holders])
        mounts.append(Bind(f"{survey.repo}/{store}", f"{SHARED}/{store}"))
        for path in private:
            if os.path.isdir(f"{survey.repo}/{path}"):
                mounts.append(Tmpfs(f"{SHARED}/{path}"))
            else:
                mounts.append(Bind(os.devnull, f"{SHARED}/{path}"))
    return Sharing(packages, tuple(mounts), tuple(store for store in stores if store not in copied))


def _is_disposable(repository: Repository, store: str) -> bool:
    """Tell whether git ignores the folder, and nothing in it can land."""
    for named in repository.rules.allow[0].literals:
        is_dependency = _NODE in named.split("/") or is_within_any(named, *repository.survey.virtualenvs)
        if is_dependency and (is_within(named, store) or is_within(store, named)):
            return False
    if not (checkout := nearest_checkout(repository.checkouts, store)):
        return True
    folder = relative_to(store, checkout.path) + "/"
    return bool(checkout.ignored([folder])) and not any(path.startswith(folder) for path in checkout.tracked)


def _is_store(survey: Survey, folder: str) -> bool:
    """Tell whether packages are installed in the folder, and it is not itself inside a package."""
    *above, name = folder.split("/")
    if _NODE in above or "site-packages" in above or survey.is_hidden(folder):
        return False
    if ".yarn" in above:  # Yarn knows an unplugged package by its real path
        return False
    return name == _NODE or (name == "site-packages" and not survey.virtualenvs.isdisjoint(ancestors(folder)))


def _is_large(survey: Survey, stores: list[str]) -> bool:
    count, pending = 0, list(stores)
    while pending and count < _MIN_ENTRIES:
        folder = pending.pop()
        count += len(survey.names(folder))
        pending += _subfolders(survey, folder)
    return count >= _MIN_ENTRIES


def _subfolders(survey: Survey, folder: str) -> list[str]:
    return [path for name in survey.names(folder) if (path := join(folder, name)) in survey.folders]


def _packages(survey: Survey, store: str) -> Iterator[str]:
    """Yield the package folders, but not those in which tools keep their state, which must stay writable."""
    for path in _subfolders(survey, store):
        name = name_of(path)
        if name.startswith("@"):
            yield from _packages(survey, path)
        elif name.endswith((".dist-info", ".egg-info")):
            continue  # uv takes a package for missing if this is a link
        elif not name.startswith(".") and name != "__pycache__":
            yield path


def _self_contained(survey: Survey, store: str, packages: list[str]) -> list[str]:
    """Leave out the packages that depend on one of the repository's own, which only a copied package can reach."""
    scopes = [store, *(folder for folder in _subfolders(survey, store) if folder.startswith(f"{store}/@"))]
    entries = (join(scope, name) for scope in scopes for name in survey.names(scope))
    links = (path for path in entries if path not in survey.folders and store.endswith(_NODE))
    needed = [p for p in links if not is_within(os.path.realpath(f"{survey.repo}/{p}"), f"{survey.repo}/{store}")]
    if not needed:
        return packages
    manifests = dict.fromkeys(packages, b"")
    with Tree(survey.repo) as repo:
        for package in packages:
            with log.best_effort(f"read the manifest of {package}"):
                manifests[package] = repo.read(f"{package}/package.json", _MAX_MANIFEST_BYTES) or b""
    for path in needed:
        key = os.fsencode(f'"{path[len(store) + 1 :]}":')
        for package in [package for package, manifest in manifests.items() if key in manifest]:
            del manifests[package]
            needed.append(package)
    return list(manifests)
