"""Rewriting the paths in a copy that would lead to the repository, where the command cannot reach it."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from sandboxrun.fs.paths import ancestors, is_within, join, parent_of, relative_to, relocated
from sandboxrun.fs.tree import Tree
from sandboxrun.repo.git import nearest_checkout
from sandboxrun.workspace.editables import ORIGIN, local_installs, updated_records
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

_MAX_SCRIPT_BYTES, _MAX_RECORD_BYTES = 1 << 20, 1 << 25


def relocate_copy(repository: Repository, copy: Tree, place: str, links: Iterable[str]) -> dict[str, str]:
    """Make a copy work at `place`, where the command finds it. Return the text or digest of each altered path."""
    survey, altered = repository.survey, dict[str, str]()
    if place != survey.repo:
        altered |= _relocate_links(repository, copy, place, links)
        scripts = _virtualenv_files(survey)
        altered |= relocate_files(repository, copy.root, scripts, {survey.repo: place}, _MAX_SCRIPT_BYTES)
    for path, content, _ in updated_records(survey, copy.root, is_copy=True):
        altered |= _rewrite(repository, copy, path, content)
    return altered


def relocate_files(
    repository: Repository, files: str, paths: Iterable[str], moves: Mapping[str, str], limit: int = _MAX_RECORD_BYTES
) -> dict[str, str]:
    """Rewrite the paths in these text files of a copy. Return the new digest of each file that was altered."""
    altered: dict[str, str] = {}
    with Tree(files) as copy:
        for path in paths:
            text = os.fsdecode(copy.read(path, limit) or b"")
            if "\0" not in text and (new := relocated(text, moves)) != text:
                altered |= _rewrite(repository, copy, path, os.fsencode(new))
    return altered


def _relocate_links(repository: Repository, copy: Tree, place: str, links: Iterable[str]) -> dict[str, str]:
    """Make links lead from `place`, where the command finds the copy, to what they led to. Return their new texts."""
    repo, altered = repository.path, {}
    for path in links:
        old = new = copy.readlink(path)
        if is_within(old, repo):
            new = place + old.removeprefix(repo)
        elif not is_within(target := os.path.normpath(os.path.join(repo, parent_of(path), old)), repo):
            new = old if old.startswith("/") else target
        if new != old and _may_alter(repository, path):
            parent, name = copy.at(path)
            altered[path] = new
            os.unlink(name, dir_fd=parent)
            os.symlink(new, name, dir_fd=parent)
    return altered


def _rewrite(repository: Repository, copy: Tree, path: str, content: bytes) -> dict[str, str]:
    """Replace a file's content if we may, and return its new digest by its path."""
    if path in repository.survey.masked or not (status := copy.stat(path)) or not _may_alter(repository, path):
        return {}
    parent, name = copy.at(path)
    os.unlink(name, dir_fd=parent)
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb") as file:
        file.write(content)
        os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
    return {path: copy.digest(path)}


def _virtualenv_files(survey: Survey) -> Iterator[str]:
    """Yield the files of virtualenvs that hold absolute paths: scripts, and the files of editable installs."""
    yield from (f"{install}/{ORIGIN}" for install in local_installs(survey))
    for virtualenv in survey.virtualenvs:
        yield from (f"{virtualenv}/bin/{name}" for name in survey.names(f"{virtualenv}/bin"))
    for folder in survey.folders:
        if folder.endswith("/site-packages") and not survey.virtualenvs.isdisjoint(ancestors(folder)):
            for name in survey.names(folder):
                if name.endswith((".pth", ".egg-link")) or name.startswith(("__editable__", "_editable_impl_")):
                    yield join(folder, name)


def _may_alter(repository: Repository, path: str) -> bool:
    """Tell whether we may alter a file: git must not then call it modified, and no edit of it may be able to land."""
    checkout = nearest_checkout(repository.checkouts, path)
    is_tracked = checkout and relative_to(path, checkout.path) in checkout.tracked
    return not is_tracked and not repository.rules.names_exactly(path)
