"""Freeing space. Only `drop` deletes work that never landed, or the only copy of a deleted file."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import DiskFull, SandboxrunError
from sandboxrun.fs import nfs
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import names_in
from sandboxrun.fs.trash import delete_later, move_to_trash, trash_in
from sandboxrun.fs.tree import Tree, remove, space_used
from sandboxrun.promotion import landed
from sandboxrun.promotion.journal import JOURNAL, UNDO, needs_recovery
from sandboxrun.repo.state import WARM_COPY, repository_folders
from sandboxrun.store.runs import Run, list_runs

UNDO_SECONDS = 14 * 86400
UNDO_BYTES = 1 << 30  # for each repository
_SWEEP_SECONDS, _WARM_SECONDS = 3600, 7 * 86400


class Freed(Struct):
    expired: list[str] = []  # the runs that can no longer be undone
    bytes: int = 0


def sweep_if_due(run: Run) -> None:
    marker = f"{run.repo_folder}/swept"
    with suppress(FileNotFoundError):
        if abs(time.time() - os.stat(marker).st_mtime) < _SWEEP_SECONDS:
            return
    with open(marker, "w"):
        os.utime(marker)
    for trash in trash_in(run.repo_folder):
        delete_later(trash)
    sweep(run.state, run.repo_folder, Freed(), UNDO_SECONDS, UNDO_BYTES)
    for folder in repository_folders(run.state):  # a repository that is no longer used gets no sweep of its own
        with suppress(FileNotFoundError):
            if time.time() - os.stat(f"{folder}/{WARM_COPY}").st_mtime > _WARM_SECONDS:
                delete_later(move_to_trash(f"{folder}/{WARM_COPY}", run.repo_folder))


def sweep(state: str, repo_folder: str, freed: Freed, max_age: float, max_bytes: int) -> None:
    """Expire undo data that is too old or too large, oldest first. That of the last promotion expires only by age."""
    with locked(repo_folder):
        if needs_recovery(repo_folder):
            return
        parts = (part for run in list_runs(state, repo_folder) for part in (*run.landings(), run))
        times = {part: moment for part in parts if (moment := _promoted_at(part))}
        total = 0
        for number, run in enumerate(sorted(times, key=times.__getitem__, reverse=True)):
            with log.best_effort(f"sweep {run.id}", BlockingIOError, SandboxrunError), locked(run.top, wait=False):
                size = space_used(f"{run.folder}/{UNDO}")
                total += size
                if time.time() - times[run] > max_age or (number and total > max_bytes):
                    _expire(run, size, freed)


def clear_leftovers(state: str, repo_folder: str, freed: Freed) -> None:
    """Delete the warm copy, and the trash, scratch folders and temporary runs that a crash left behind."""
    with suppress(FileNotFoundError):
        move_to_trash(f"{repo_folder}/{WARM_COPY}", repo_folder)
    for trash in trash_in(repo_folder):
        with suppress(FileNotFoundError), locked(trash):  # waits for a process that is still deleting it
            freed.bytes += space_used(trash)
            remove(trash)
    leftovers = [f"{repo_folder}/trash", *(run.scratch for run in list_runs(state, repo_folder) if run.has_report())]
    temporary = [f"{repo_folder}/temporary/{name}" for name in names_in(f"{repo_folder}/temporary")]
    for path in (*filter(os.path.isdir, leftovers), *temporary):
        lock = path if path in temporary else os.path.dirname(path)
        with suppress(BlockingIOError, FileNotFoundError), locked(lock, wait=False):  # it is in use, or just was
            freed.bytes += space_used(path)
            remove(path)


def _promoted_at(run: Run) -> float | None:
    """Return when the run landed, or None if it has no undo data."""
    with suppress(FileNotFoundError):
        if os.path.isdir(f"{run.folder}/{UNDO}"):
            return os.stat(f"{run.folder}/landed.json").st_mtime
    return None


def _expire(run: Run, size: int, freed: Freed) -> None:
    record = landed.load(run.folder)
    if record.changes and not record.expired:
        landed.expire(run.folder)
        freed.expired += [] if run.id in freed.expired else [run.id]
        freed.bytes += size - space_used(f"{run.folder}/{UNDO}")


def delete_run(run: Run, record: Callable[[], None]) -> None:
    """Record a run's deletion, and delete it. On a full disk, the deletion must make room for the record first."""
    try:
        record()
    except DiskFull:
        remove(run.folder)
        record()
        return
    remove(trash := f"{run.repo_folder}/trash")
    with log.best_effort("move the run aside"):  # so that a crash does not leave half of a run
        os.rename(run.folder, trash)
    with Tree(run.repo_folder) as tree:
        nfs.delete_files(tree, "trash")
    remove(trash)
    remove(run.folder)


def abandon_run(run: Run) -> str:
    """Set a run and the damaged journal aside, since its folder may hold the user's files. Return their new place."""
    os.rename(run.folder, folder := f"{run.repo_folder}/abandoned-{run.id}")
    os.rename(f"{run.repo_folder}/{JOURNAL}", f"{folder}/{JOURNAL}")
    return folder
