"""Comparing a warm or an empty copy with the repository, so that only the missing files are left to copy."""

import os
import stat
from collections.abc import Collection, Mapping, Set
from functools import partial
from operator import attrgetter

from sandboxrun.fs import clock
from sandboxrun.fs.paths import join, parent_of
from sandboxrun.fs.tree import FOLDER, Tree, opened, remove, statuses_in
from sandboxrun.linux import parallel
from sandboxrun.workspace.survey import Survey
from sandboxrun.workspace.warm import Versions

_UNSAVED_NS = 3600 * 10**9  # the kernel usually saves a page within 30 seconds
_version_of = attrgetter("st_ino", "st_ctime_ns")


class CopyUpdate:
    """Gives a copy the repository's folders, takes out each file that is outdated, and lists what must be copied."""

    def __init__(self, survey: Survey, copy: Tree, earlier: Versions, left_out: Collection[str]) -> None:
        """Prepare to update a copy that holds the file versions in `earlier`. The paths in `left_out` are removed."""
        self._survey, self._copy, self._earlier, self._left_out = survey, copy, earlier, left_out
        self.versions: Versions = {}  # those that the copy will hold once the lacking names are copied
        self.inodes: dict[str, int] = {}  # of the copy's folders, parents first
        self.other_modes: set[str] = set()  # the folders that do not have the repository's mode
        self.lacking: dict[str, list[str]] = {}  # by folder, the names that must be copied
        self.recent: list[str] = []  # the files among those that may still have unsaved pages

    def prepare(self, was_whole: int) -> None:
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

    def _statuses(self, repo: int, folder: str) -> list[os.stat_result]:
        """Return the status of each name in a folder of the repository, or none if the host is changing it."""
        return statuses_in(repo, folder, self._survey.folders[folder][0], self._survey.names(folder)) or []

    def _has_changed(self, repo: int, folder: str) -> bool:
        hashes = [*map(hash, map(_version_of, self._statuses(repo, folder)))]
        return self._earlier[folder] != (self._survey.folders[folder][3], hashes)

    def _renew(self, repo: int, folder: str) -> list[str]:
        """Leave only what is current in a folder of the copy, and return the subfolders that had to be made."""
        survey, names = self._survey, self._survey.names(folder)
        wanted = {name for name in names if name != ".git" and join(folder, name) not in self._left_out}
        subfolders = {name for name in wanted if join(folder, name) in survey.folders}
        statuses = dict(zip(names, self._statuses(repo, folder), strict=False))
        unchanged = self._record_versions(folder, {name: statuses[name] for name in statuses.keys() & wanted})
        kept = self._remove_others(folder, subfolders, unchanged - subfolders)
        for name in subfolders - kept:
            os.mkdir(name, 0o700, dir_fd=self._copy.folder(folder))
        self.lacking[folder] = sorted(wanted - subfolders - kept)
        for name in statuses.keys() & self.lacking[folder]:
            if stat.S_ISREG(statuses[name].st_mode) and statuses[name].st_ctime_ns > survey.started - _UNSAVED_NS:
                self.recent.append(join(folder, name))
        return [join(folder, name) for name in subfolders - kept]

    def _record_versions(self, folder: str, statuses: Mapping[str, os.stat_result]) -> set[str]:
        """Record the present version of each name in a folder, and return the names whose copy is still up to date."""
        hashes = dict.fromkeys(self._survey.names(folder), 0)
        for name, status in statuses.items():
            # A file that has changed within this clock tick could change again with the same ctime.
            if not clock.is_after(status.st_ctime_ns, self._survey.started):
                hashes[name] = hash(_version_of(status))
        self.versions[folder] = (self._survey.folders[folder][3], [*hashes.values()])
        old_names, old_hashes = self._earlier.get(folder, ("", []))
        old = zip(old_names.split("/"), old_hashes, strict=False)
        return {name for name, version in old if version and hashes.get(name) == version}

    def _remove_others(self, folder: str, subfolders: Set[str], files: Set[str]) -> set[str]:
        """Remove all but these subfolders and files from a folder of the copy, and return the names that are left."""
        os.fchmod(fd := self._copy.folder(folder), 0o700)
        with os.scandir(fd) as scan:
            present = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        kept = {name for name, is_dir in present.items() if name in (subfolders if is_dir else files)}
        for name in present.keys() - kept:
            remove(name, fd)
        return kept
