"""The copy workspace, for where an overlay cannot be used."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress

from sandboxrun.fs import clock
from sandboxrun.fs.content import copy_content
from sandboxrun.fs.tree import Tree
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey


def make_copy(survey: Survey, files: str, counted: Callable[[list[str]], Iterable[str]]) -> Workspace:
    """Files that we may not read join `survey.hidden`, so that their absence is not taken for a deletion."""
    os.mkdir(files, 0o700)
    copied: dict[str, int] = {}
    with Tree(survey.repo) as source, Tree(files) as target:
        for folder in counted(sorted(survey.folders)):
            if folder in survey.hidden or not survey.hidden.isdisjoint(ancestors(folder)):
                continue
            copied[folder] = os.fstat(target.folder(folder, create=True)).st_ino
            for name in survey.names(folder):
                path = join(folder, name)
                if name != ".git" and path not in survey.hidden and path not in survey.folders:
                    try:
                        with suppress(FileNotFoundError):
                            _copy_entry(source.folder(folder), target.folder(folder), name)
                    except PermissionError:
                        survey.hidden.add(path)
        copy_folder_modes(survey, target, set(copied) - {""})
    return Workspace("copy", files, files, copied=copied, ready=clock.stamp(files))


def _copy_entry(source: int, target: int, name: str) -> None:
    status = os.stat(name, dir_fd=source, follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
    elif stat.S_ISREG(status.st_mode):
        copy_file((source, name), (target, name), status.st_mode & 0o777)


def copy_file(source: tuple[int, str], target: tuple[int, str], mode: int) -> None:
    """Each place is a folder's descriptor and a name. The target must not exist."""
    reader = os.open(source[1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=source[0])
    try:
        status = os.fstat(reader)
        writer = os.open(target[1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target[0])
        try:
            copy_content(reader, writer, status)
            os.fchmod(writer, mode)
            os.utime(writer, ns=(status.st_atime_ns, status.st_mtime_ns))  # build tools go by it
        finally:
            os.close(writer)
    finally:
        os.close(reader)
