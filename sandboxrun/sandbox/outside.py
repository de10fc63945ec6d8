"""Finding and keeping what a command wrote beside the repository, or elsewhere in its private home."""

import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandboxrun import log
from sandboxrun.fs import clock
from sandboxrun.fs.paths import ancestors, is_within, is_within_any, join, parent_of, relative_to
from sandboxrun.fs.tree import Tree, statuses_below
from sandboxrun.judge.builtin import LITTER
from sandboxrun.linux.mounts import Bind
from sandboxrun.repo.state import RunFolder, home_folder
from sandboxrun.workspace.repository import Repository

_TEMPORARY = ("/tmp", "/var/tmp")
_SHOWN = 3


def parent_mount(repo: str, home: str, run: RunFolder) -> list[Bind]:
    """Give the repository a parent that outlasts the sandbox, if it would otherwise be in the private /tmp."""
    parent = parent_of(repo)
    if parent in _TEMPORARY or not is_within_any(parent, *_TEMPORARY) or is_within(parent, home):
        return []
    os.mkdir(run.beside, 0o700)
    return [Bind(run.beside, parent, True)]


def keep_outside_work(repository: Repository, run: RunFolder, home: str) -> list[str]:
    """Keep the new files outside the repository, and return notes on them. `home` is the private home on the host."""
    notes: list[str] = []
    for top, inside in ((home, home_folder(repository.caller.environ)), (run.beside, parent_of(repository.path))):
        with log.best_effort("look outside the repository"), suppress(FileNotFoundError), Tree(top) as tree:
            above_repo = ancestors(relative_to(repository.path, inside)) if is_within(repository.path, inside) else ()
            for path in list(_work_in(tree, ["", *above_repo], repository.survey.started)):
                kept = f"{top}/{path}"
                if is_within(top, run.scratch):  # a home that the policy keeps is left as it is
                    os.makedirs(folder := f"{run.outside}/{len(notes)}", 0o700, exist_ok=True)
                    parent, name = tree.at(path)
                    os.rename(name, kept := f"{folder}/{name}", src_dir_fd=parent)
                copy = shlex.join(["cp", "-ri", kept, f"{inside}/{parent_of(path)}"])
                notes.append(f"{inside}/{path} is outside the repository, so it does not land; to fetch it: {copy}")
    if len(notes) > _SHOWN:
        notes[_SHOWN:] = [f"{len(notes) - _SHOWN:,} more such paths are kept beside those"]
    return notes


def _work_in(tree: Tree, folders: list[str], since: int) -> Iterator[str]:
    """Yield the entries of these folders that hold something new. Tools keep their state under names with a dot."""
    for folder in folders:
        for name in sorted(tree.names(folder)):
            path = join(folder, name)
            if name.startswith(".") or name in LITTER or path in ("go", *folders) or not (status := tree.stat(path)):
                continue
            statuses = statuses_below(f"{tree.root}/{path}") if stat.S_ISDIR(status.st_mode) else [status]
            # A mount point is empty, so it never counts.
            if any(stat.S_ISREG(s.st_mode) and s.st_size and clock.is_after(s.st_ctime_ns, since) for s in statuses):
                yield path
