"""The copy workspace, for where an overlay cannot be used."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from sandboxrun.fs import clock
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import ancestors, is_within, join, parent_of, relative_to, relocated
from sandboxrun.fs.tree import Tree
from sandboxrun.repo.git import nearest_checkout
from sandboxrun.workspace.editables import ORIGIN, local_installs, updated_records
from sandboxrun.workspace.overlay import Workspace, copy_folder_modes
from sandboxrun.workspace.placeholders import show_masked
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.sharing import SHARED, plan_sharing
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey

_FOLDERS_PER_BATCH = 32
_THREADS = 2  # more would only queue for the interpreter lock
_MAX_SCRIPT_BYTES, _MAX_RECORD_BYTES = 1 << 20, 1 << 25


def make_copy(repository: Repository, files: str, moves: Mapping[str, str]) -> Workspace:
    """Copy the repository into `files`. Large sets of installed packages become links instead.

    The survey is corrected to what was really copied, so that no absence is taken for a deletion by the command.
    """
    survey, sharing, place = repository.survey, plan_sharing(repository), relocated(repository.path, moves)
    links = {package: f"{relocated(SHARED, moves)}/{package}" for package in sharing.packages}
    os.mkdir(files, 0o777)
    umask = ~os.stat(files).st_mode & 0o777  # os.umask would change it under other threads
    os.chmod(files, 0o700)
    with Tree(files) as target:
        copied = _make_folders(survey, target, links)
        folders = list(copied)
        batches = [folders[at : at + _FOLDERS_PER_BATCH] for at in range(0, len(folders), _FOLDERS_PER_BATCH)]
        pool = ThreadPoolExecutor(_THREADS)
        try:
            results = pool.map(partial(_copy_files, survey, files, umask), batches)
            progress = repository.caller.counted("copying", batches)
            absolute = [link for _, found in zip(progress, results, strict=True) for link in found]
        finally:
            pool.shutdown(cancel_futures=True)
        for path, text in links.items():
            parent, name = target.at(path)
            os.symlink(text, name, dir_fd=parent)
        show_masked(survey, target)
        altered: dict[str, str] = {}
        if place != survey.repo:
            altered |= _relocate_links(repository, target, place, absolute)
            altered |= relocate_files(
                repository, files, _virtualenv_files(survey), {survey.repo: place}, _MAX_SCRIPT_BYTES
            )
        for path, content, _ in updated_records(survey, files, is_copy=True):
            altered |= _rewrite(repository, target, path, content)
        digests = {} if clock.notices_mapped_writes(files) else _digests(target, folders)
        copy_folder_modes(survey, target, set(copied) - {""})
    ready = clock.stamp(files)
    return Workspace("copy", files, files, (), sharing.mounts, sharing.stores, copied, ready, links | altered, digests)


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


def _make_folders(survey: Survey, target: Tree, links: Mapping[str, str]) -> dict[str, int]:
    """Create the copy's folders, and return the inode of each, in tree order."""
    wanted = {""}
    for folder in survey.folders:
        if parent_of(folder) in wanted and folder not in survey.hidden and folder not in links:
            wanted.add(folder)
    return {folder: os.fstat(target.folder(folder, create=True)).st_ino for folder in sorted(wanted)}


def _copy_files(survey: Survey, files: str, umask: int, folders: list[str]) -> list[str]:
    """Copy the files and links in these folders, and return the paths of the links that may not survive a move."""
    absolute = []
    with Tree(survey.repo) as source, Tree(files) as target:
        for folder in folders:
            left_out = (survey.hidden, survey.masked, survey.folders)
            names = [name for name in survey.names(folder) if not any(join(folder, name) in each for each in left_out)]
            missing, inode = set(names) - {".git"}, 0
            if source.is_folder(folder):
                with suppress(FileNotFoundError, NotADirectoryError):  # the host has just moved it
                    inode = os.fstat(source.folder(folder)).st_ino
            for name in list(missing) if inode else ():
                try:
                    text = _copy_entry(source.folder(folder), target.folder(folder), name, umask)
                except PermissionError:
                    survey.hidden.add(join(folder, name))
                    text = ""
                if text is not None:
                    missing.remove(name)
                if text and (text.startswith("/") or name == "node_modules"):
                    absolute.append(join(folder, name))
            if missing or inode not in (0, survey.folders[folder][0]):
                survey.correct(folder, inode or survey.folders[folder][0], missing)
    return absolute


def _copy_entry(source: int, target: int, name: str, umask: int) -> str | None:
    """Copy a file or a link. Return the link's text, "" for a file, or None if the host has removed or replaced it."""
    try:
        try:
            return "" if copy_file((source, name), (target, name), umask=umask) else None
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        os.symlink(text := os.readlink(name, dir_fd=source), name, dir_fd=target)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ENXIO):
            raise
        return None
    return text


def _digests(copy: Tree, folders: Iterable[str]) -> dict[str, str]:
    paths = (join(folder, name) for folder in folders for name in copy.names(folder))
    return {path: copy.digest(path) for path in paths if (entry := entry_at(copy, path)) and entry.kind == "file"}


def _may_alter(repository: Repository, path: str) -> bool:
    """Tell whether we may alter a file: git must not then call it modified, and no edit of it may be able to land."""
    checkout = nearest_checkout(repository.checkouts, path)
    is_tracked = checkout and relative_to(path, checkout.path) in checkout.tracked
    return not is_tracked and not repository.rules.names_exactly(path)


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
