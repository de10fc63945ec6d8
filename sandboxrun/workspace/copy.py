"""The copy workspace, for where an overlay cannot be used."""

import errno
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sandboxrun.fs import clock
from sandboxrun.fs.content import copy_file
from sandboxrun.fs.tree import Tree
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.repoint import repoint
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey

_FOLDERS_A_BATCH = 32
_THREADS = 2  # more would only queue for the interpreter lock


def make_copy(
    survey: Survey,
    files: str,
    links: Mapping[str, str],
    place: str,
    may_alter: Callable[[str], bool],
    counted: Callable[[list[list[str]]], Iterable[object]],
) -> Workspace:
    """`links` stand in for the folders at their paths. `place` is where the command will find the copy.

    Files that we may not read join `survey.hidden`, so that their absence is not taken for a deletion.
    """
    os.mkdir(files, 0o777)
    umask = ~os.stat(files).st_mode & 0o777  # os.umask would change it under other threads
    os.chmod(files, 0o700)
    with Tree(files) as target:
        copied = _make_folders(survey, target, links)
        folders = list(copied)
        batches = [folders[at : at + _FOLDERS_A_BATCH] for at in range(0, len(folders), _FOLDERS_A_BATCH)]
        pool = ThreadPoolExecutor(_THREADS)
        try:
            results = pool.map(partial(_fill, survey, files, umask), batches)
            absolute = [link for _, found in zip(counted(batches), results, strict=True) for link in found]
        finally:
            pool.shutdown(cancel_futures=True)
        for path, text in links.items():
            parent, name = target.at(path)
            os.symlink(text, name, dir_fd=parent)
        altered = repoint(survey, target, place, absolute, may_alter) if place != survey.repo else {}
        copy_folder_modes(survey, target, set(copied) - {""})
    return Workspace("copy", files, files, copied=copied, ready=clock.stamp(files), altered={**links, **altered})


def _make_folders(survey: Survey, target: Tree, links: Mapping[str, str]) -> dict[str, int]:
    """Returns the inode of each, in tree order."""
    wanted = {""}
    for folder in survey.folders:
        if folder.rpartition("/")[0] in wanted and folder not in survey.hidden and folder not in links:
            wanted.add(folder)
    return {folder: os.fstat(target.folder(folder, create=True)).st_ino for folder in sorted(wanted)}


def _fill(survey: Survey, files: str, umask: int, folders: list[str]) -> list[str]:
    """Copy all but folders. Returns the absolute links."""
    absolute = []
    with Tree(survey.repo) as source, Tree(files) as target:
        for folder in folders:
            for name in survey.names(folder):
                path = join(folder, name)
                if name == ".git" or path in survey.hidden or path in survey.folders:
                    continue
                try:
                    if _copy_entry(source.folder(folder), target.folder(folder), name, umask).startswith("/"):
                        absolute.append(path)
                except FileNotFoundError:
                    continue
                except PermissionError:
                    survey.hidden.add(path)
    return absolute


def _copy_entry(source: int, target: int, name: str, umask: int) -> str:
    """Returns its text, if it is a link."""
    try:
        copy_file((source, name), (target, name), umask=umask)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        os.symlink(text := os.readlink(name, dir_fd=source), name, dir_fd=target)
        return text
    return ""
