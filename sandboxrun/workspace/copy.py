"""The copy workspace, for where an overlay cannot be used."""

import errno
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import batched
lazy from concurrent.futures import ThreadPoolExecutor

from sandboxrun.fs import clock
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import join, relocated
from sandboxrun.fs.tree import Tree
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.copy_update import CopyUpdate
from sandboxrun.workspace.overlay import Workspace, copy_folder_modes
from sandboxrun.workspace.placeholders import show_masked
from sandboxrun.workspace.relocation import relocate_copy
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.sharing import SHARED, plan_sharing
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey
from sandboxrun.workspace.warm import WarmCopy, can_stay_warm, take_warm, write_back

_FOLDERS_PER_BATCH = 32
_THREADS = 2  # more would only queue for the interpreter lock


def make_copy(
    repository: Repository, run: RunFolder, moves: Mapping[str, str], *, may_reuse: bool
) -> tuple[Workspace, WarmCopy | None]:
    """Copy the repository into the run's `files`. Large sets of installed packages become links instead.

    The survey is corrected to what was really copied, so that no absence is taken for a deletion by the command.
    """
    survey, sharing, files = repository.survey, plan_sharing(repository), run.files
    links = {package: f"{relocated(SHARED, moves)}/{package}" for package in sharing.packages}
    is_reusable = may_reuse and can_stay_warm(repository, run)
    earlier, was_whole = take_warm(run, survey.started) if is_reusable else ({}, 0)
    os.makedirs(files, 0o700, exist_ok=True)
    with Tree(files) as target:
        update = CopyUpdate(survey, target, earlier, {*survey.hidden, *survey.masked, *links})
        update.prepare(was_whole)
        write_back(survey.repo, update.recent if is_reusable else ())
        absolute = _copy_all(repository, run, update.lacking)
        for folder in (folder for folder in update.lacking if not survey.folders[folder][1]):
            del update.versions[folder]  # the host was changing it, so we do not know which versions we got
        for path, text in links.items():
            parent, name = target.at(path)
            os.symlink(text, name, dir_fd=parent)
        show_masked(survey, target)
        altered = links | relocate_copy(repository, target, relocated(survey.repo, moves), absolute)
        digests = {} if clock.notices_mapped_writes(files) else _digests(target, update.inodes)
        copy_folder_modes(survey, target, update.other_modes - {""})
    ready = clock.stamp(files)
    workspace = Workspace(
        "copy", files, files, (), sharing.mounts, sharing.stores, update.inodes, ready, altered, digests
    )
    # A file that could not be read is hidden by now, and must be tried again by the next run.
    unfit = {*altered, *absolute, *survey.hidden, *survey.masked, *repository.rules.revealed}
    return workspace, WarmCopy(workspace, update.versions, unfit) if is_reusable and not digests else None


def _copy_all(repository: Repository, run: RunFolder, lacking: Mapping[str, list[str]]) -> list[str]:
    """Copy these names of each folder, and return the paths of the links that may not survive a move."""
    os.mkdir(probe := f"{run.scratch}/umask", 0o777)
    umask = ~os.stat(probe).st_mode & 0o777  # os.umask would change it under other threads
    work, folders = partial(_copy_files, repository.survey, run.files, umask), sorted(lacking.items())
    if len(folders) <= _FOLDERS_PER_BATCH:
        return work(folders)
    batches = [*batched(folders, _FOLDERS_PER_BATCH, strict=False)]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        results = zip(repository.caller.counted("copying", batches), pool.map(work, batches), strict=True)
        return [link for _, found in results for link in found]
    finally:
        pool.shutdown(cancel_futures=True)


def _copy_files(survey: Survey, files: str, umask: int, folders: Iterable[tuple[str, list[str]]]) -> list[str]:
    absolute = []
    with Tree(survey.repo) as source, Tree(files) as target:
        for folder, names in folders:
            missing, inode = set(names), 0
            if source.is_folder(folder):
                with suppress(FileNotFoundError, NotADirectoryError):  # the host has just moved it
                    inode = os.fstat(source.folder(folder)).st_ino
            for name in names if inode else ():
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
