"""Keeping track of what a live run has landed, durably enough that a kill loses nothing and blames nobody."""

import json
import os
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import Damaged
from sandboxrun.fs import stored
from sandboxrun.fs.paths import join
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.refresh import advance_baselines
from sandboxrun.git.refs import RefFiles
from sandboxrun.judge.changes import Change
from sandboxrun.live.checkpoint import Checkpoint
from sandboxrun.merging.bases import copy_bases, drop_bases
from sandboxrun.promotion import landed
from sandboxrun.promotion.journal import UNDO
from sandboxrun.promotion.series import is_replacement_of
from sandboxrun.repo.git import read_or_empty
from sandboxrun.repo.state import RunFolder
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import EarlierLandings, Repository
from sandboxrun.workspace.snapshot import copy_if
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.versions import SyncStep


class _Entry(Struct, frozen=True):
    """One line of the log."""

    steps: list[SyncStep]
    landing: str = ""  # the name of the landing that they stem from


def record_steps(repository: Repository, run: RunFolder, steps: list[SyncStep], landing: str = "") -> None:
    with open(f"{run.scratch}/steps.jsonl", "ab") as file:
        file.write(stored.encode(_Entry(steps, landing)) + b"\n")
    for step in steps:
        repository.survey.record(step)


def prepare_landing(repository: Repository, run: RunFolder, landing: RunFolder, checkpoint: Checkpoint) -> None:
    """Save all that `adopt_landing` needs, since the landing moves its files away."""
    freeze_rules(repository, run)
    stored.save(f"{landing.folder}/steps.json", (checkpoint.steps, checkpoint.git), sync=False)
    os.mkdir(f"{landing.folder}/next-bases", 0o700)
    with Tree(landing.files) as files, Tree(f"{landing.folder}/next-bases") as bases:
        for change in checkpoint.change_set.changes:
            if change.path not in checkpoint.change_set.moved_along:
                copy_if(files, bases, change.path, bool)


def adopt_landing(repository: Repository, run: RunFolder, landing: RunFolder, *, has_followed: bool) -> list[str]:
    """Make what has landed the new starting point. Return the paths at which the repository has something else."""
    record = landed.load(landing.folder)
    by_path, git = stored.load(f"{landing.folder}/steps.json", tuple[dict[str, SyncStep], dict[str, RefFiles]])
    steps, differing = [], []
    with Tree(repository.path) as repo:
        for change in record.changes:
            step, status = by_path.get(change.path), repo.stat(change.path)
            is_own = step and not os.path.lexists(f"{landing.unmerged}/{change.path}") and _is_there(repo, change)
            if step and step.folder:
                steps.append(replace(step, folder=(status.st_ino if status else 0, step.folder[1])))
            elif step:
                steps.append(replace(step, ctime=(status.st_ctime_ns if status else -1) if is_own else 0))
            differing += [] if is_own else [change.path]
    paths = [change.path for change in record.changes]
    drop_bases(run, paths)
    copy_bases(f"{landing.folder}/next-bases", run, paths)
    if has_followed:
        advance_baselines(run, git)
    record_steps(repository, run, steps, os.path.basename(landing.folder))
    count_landing(repository.earlier, landing)
    remove(f"{landing.folder}/next-bases")
    return differing


def count_landing(earlier: EarlierLandings, landing: RunFolder) -> None:
    record = landed.load(landing.folder)
    earlier.count += bool(record.changes or record.git)
    with Tree(landing.folder) as folder:
        for effect in (effect for effect in record.effects if effect.path in earlier.changes):
            is_own = False
            with log.best_effort(f"read what {effect.path} was before a landing"):
                is_own = is_replacement_of(folder, effect, earlier.changes[effect.path].after)
            earlier.shared.update(() if is_own else [effect.path])
    for change in record.changes:
        first = earlier.changes.get(change.path, change)
        earlier.changes[change.path] = Change(change.path, first.before, change.after)
        earlier.originals.setdefault(change.path, f"{landing.folder}/{UNDO}")


def standing_landings(run: Run) -> EarlierLandings:
    """Count the landings that the user has not undone."""
    standing = EarlierLandings()
    for landing in run.landings():
        count_landing(standing, landing)
    return standing


def restore_progress(repository: Repository, run: Run) -> None:
    """Bring the survey of a killed run up to date with all that it had landed or been shown."""
    if os.path.isdir(run.ignore_rules):
        repository.use_ignore_rules(run.ignore_rules)
    adopted = set()
    for line in read_or_empty(f"{run.scratch}/steps.jsonl").splitlines():
        with log.best_effort("read a line of the log of steps", ValueError):  # the kill may have cut the last one
            entry = msgspec.convert(json.loads(line), _Entry)
            adopted.add(entry.landing)
            for step in entry.steps:
                repository.survey.record(step)
    for landing in run.landings():
        record = landed.load(landing.folder)
        if os.path.basename(landing.folder) in adopted:
            count_landing(repository.earlier, landing)
        elif record.transaction:
            with log.best_effort("adopt a landing", FileNotFoundError, Damaged):  # after a power loss, it conflicts
                adopt_landing(repository, run, landing, has_followed=bool(record.git))
        else:
            remove(landing.folder)


def _is_there(repo: Tree, change: Change) -> bool:
    entry, after = entry_at(repo, change.path), change.after
    if not (entry and after) or entry.kind != after.kind:
        return not (entry or after)
    with suppress(PermissionError):
        return (repo.digest(change.path) if entry.kind == "file" else entry.content) == after.content
    return False


def freeze_rules(repository: Repository, run: RunFolder) -> None:
    """Keep the ignore rules and the tracked set as they are before the first landing, which could change them."""
    if os.path.isdir(run.ignore_rules):
        return
    survey, draft = repository.survey, f"{run.scratch}/ignore-rules"
    os.makedirs(draft, 0o700, exist_ok=True)
    with Tree(repository.path) as repo, Tree(draft) as copies:
        for folder in [folder for folder, listed in survey.folders.items() if ".gitignore" in listed[3]]:
            copy_if(repo, copies, join(folder, ".gitignore"), bool)
    os.rename(draft, run.ignore_rules)
    repository.use_ignore_rules(run.ignore_rules)
    for checkout in repository.checkouts:
        _ = checkout.tracked
