"""The copy workspace, for where an overlay cannot be used."""

import errno
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
lazy from concurrent.futures import ThreadPoolExecutor

from sandboxrun.fs import clock
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import join, parent_of, relocated
from sandboxrun.fs.tree import FOLDER, Tree, opened, remove, statuses_in
from sandboxrun.linux import parallel
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.overlay import Workspace, copy_folder_modes
from sandboxrun.workspace.placeholders import show_masked
from sandboxrun.workspace.relocation import relocate_copy
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.sharing import SHARED, plan_sharing
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey
from sandboxrun.workspace.warm import Versions, WarmCopy, can_stay_warm, take_warm, write_back

_FOLDERS_PER_BATCH = 32
_THREADS = 2  # more would only queue for the interpreter lock
_UNSAVED_NS = 3600 * 10**9  # the kernel usually saves a page within 30 seconds
_version_of = attrgetter("st_ino", "st_ctime_ns")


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
        update = _Update(survey, target, earlier, {*survey.hidden, *survey.masked, *links})
        update.make_folders(was_whole)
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


class _Update:
    """Gives a copy the repository's folders, and takes out each file that is outdated. The copy may be empty."""

    def __init__(self, survey: Survey, copy: Tree, earlier: Versions, left_out: Collection[str]) -> None:
        self._survey, self._copy, self._earlier, self._left_out = survey, copy, earlier, left_out
        self.versions: Versions = {}
        self.inodes: dict[str, int] = {}  # of the copy's folders, parents first
        self.other_modes: set[str] = set()  # the folders that do not have the repository's mode
        self.lacking: dict[str, list[str]] = {}  # by folder, the names that must be copied
        self.recent: list[str] = []  # the files among those that may still have unsaved pages

    def make_folders(self, was_whole: int) -> None:
        """Compare every folder. One that has changed in the copy since the time `was_whole` may lack some entries."""
        folders, top = self._survey.folders, self._copy.folder("")
        with opened(self._survey.repo, FOLDER) as repo:
            known = [folder for folder in folders if folder in self._earlier]
            changed = parallel.select(partial(self._has_changed, repo), known)
            outdated = {*changed, *(folders.keys() - known), *map(parent_of, self._left_out)}
            for folder in folders:
                if folder and (parent_of(folder) not in self.inodes or folder in self._left_out):
                    continue
                copied = os.stat(folder or ".", dir_fd=top, follow_symlinks=False)
                self.inodes[folder] = copied.st_ino
                if folder in outdated or clock.is_after(copied.st_ctime_ns, was_whole):
                    outdated.update(self._renew(repo, folder))
                else:
                    self.versions[folder] = self._earlier[folder]
                if folder in self.lacking or stat.S_IMODE(copied.st_mode) != folders[folder][2]:
                    self.other_modes.add(folder)

    def _statuses(self, repo: int, folder: str) -> list[os.stat_result] | None:
        return statuses_in(repo, folder, self._survey.folders[folder][0], self._survey.names(folder))

    def _has_changed(self, repo: int, folder: str) -> bool:
        hashes = [*map(hash, map(_version_of, self._statuses(repo, folder) or ()))]
        return self._earlier[folder] != (self._survey.folders[folder][3], hashes)

    def _renew(self, repo: int, folder: str) -> list[str]:
        """Leave only what is current in a folder of the copy, and return the subfolders that had to be made."""
        survey, names = self._survey, self._survey.names(folder)
        wanted = {name for name in names if name != ".git" and join(folder, name) not in self._left_out}
        subfolders = {name for name in wanted if join(folder, name) in survey.folders}
        hashes = dict.fromkeys(names, 0)
        statuses = dict(zip(names, self._statuses(repo, folder) or (), strict=False))
        for name, status in statuses.items():
            # A file that has changed within this clock tick could change again with the same ctime.
            if name in wanted and not clock.is_after(status.st_ctime_ns, survey.started):
                hashes[name] = hash(_version_of(status))
        self.versions[folder] = (survey.folders[folder][3], [*hashes.values()])
        old_names, old_hashes = self._earlier.get(folder, ("", []))
        old = zip(old_names.split("/"), old_hashes, strict=False)
        current = {name for name, version in old if version and hashes.get(name) == version} - subfolders
        os.fchmod(fd := self._copy.folder(folder), 0o700)
        with os.scandir(fd) as scan:
            present = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        kept = {name for name, is_dir in present.items() if name in (subfolders if is_dir else current)}
        for name in present.keys() - kept:
            remove(name, fd)
        for name in subfolders - kept:
            os.mkdir(name, 0o700, dir_fd=fd)
        self.lacking[folder] = sorted(wanted - subfolders - kept)
        for name in statuses.keys() & self.lacking[folder]:
            if stat.S_ISREG(statuses[name].st_mode) and statuses[name].st_ctime_ns > survey.started - _UNSAVED_NS:
                self.recent.append(join(folder, name))
        return [join(folder, name) for name in subfolders - kept]


def _copy_all(repository: Repository, run: RunFolder, lacking: Mapping[str, list[str]]) -> list[str]:
    """Copy these names of each folder, and return the paths of the links that may not survive a move."""
    os.mkdir(probe := f"{run.scratch}/umask", 0o777)
    umask = ~os.stat(probe).st_mode & 0o777  # os.umask would change it under other threads
    work, folders = partial(_copy_files, repository.survey, run.files, umask), sorted(lacking.items())
    if len(folders) <= _FOLDERS_PER_BATCH:
        return work(folders)
    batches = [folders[at : at + _FOLDERS_PER_BATCH] for at in range(0, len(folders), _FOLDERS_PER_BATCH)]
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
