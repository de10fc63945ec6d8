"""What the command did with git: its new commits are kept with the run, and lost work becomes a hold."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors, join, name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.git import refs
from sandboxrun.git.scratch import ORIGIN, GitBaseline
from sandboxrun.git.uncommitted import GitUsage, git_calls, uncommitted_holds, usage_of
from sandboxrun.judge.builtin import LITTER, MAX_PATH_BYTES, VIRTUALENV_MARK
from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.git import Checkout, GitError
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository

_SHOWN = 3


def collect_git_results(
    repository: Repository, run: RunFolder, changes: Sequence[Change], commands: Sequence[Sequence[str]] | None
) -> tuple[list[Finding], list[str]]:
    """Keep the new commits, and return the holds and the notes. No process starts unless the command used git.

    `commands` are all the programs that ran. After a crash we cannot tell which git commands ran, so with None we
    assume that one of them was a reset.
    """
    calls, findings, notes = git_calls(commands or ()), list[Finding](), list[str]()
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    strays = [change.path for change in changes if _is_new_git(change)]
    with Tree(run.files) as files:
        for number, baseline in enumerate(stored.load(run.git_baselines, list[GitBaseline])):
            if not (checkout := checkouts.get(baseline.path)):
                continue
            ended, was_read = baseline.refs, True
            if place := _find_scratch(files, baseline, strays):
                os.chmod(f"{files.root}/{place}", 0o700)
                with Tree(f"{files.root}/{place}") as git_dir:
                    ended, config = refs.written_refs(git_dir), git_dir.stat("config")
                    was_read = config is None or config.st_atime_ns > 0
                    if ended != baseline.refs:
                        findings += _keep_commits(checkout, baseline, git_dir, ended, f"{run.commits}/{number}")
                    notes += _keep_new_submodules(git_dir, f"{run.commits}/{number}-modules")
            if calls or was_read or ended != baseline.refs:
                usage = usage_of(calls, has_stashed=not _stashes(ended) <= _stashes(baseline.refs))
                worst = GitUsage(resets=True, cleans=True)
                findings += uncommitted_holds(repository.path, checkout, files, changes, usage if commands else worst)
        return findings, [*notes, *_stray_notes(files, strays)]


def _is_new_git(change: Change) -> bool:
    return name_of(change.path) == ".git" and change.after is not None and change.after.kind == "dir"


def _stashes(references: refs.RefFiles) -> set[str]:
    return set(references.get(refs.STASHES, "").splitlines())


def _find_scratch(files: Tree, baseline: GitBaseline, strays: list[str]) -> str | None:
    """Where it ended up. One that was moved is taken off `strays`."""
    place = join(baseline.path, ".git")
    for candidate in (place, *strays) if baseline.path else ():
        with suppress(OSError):
            if files.read(f"{candidate}/{ORIGIN}", MAX_PATH_BYTES) == os.fsencode(baseline.path):
                place = candidate
                break
    if place in strays:
        strays.remove(place)
    status = files.stat(place)
    return place if status and stat.S_ISDIR(status.st_mode) else None


def _stray_notes(files: Tree, strays: list[str]) -> Iterator[str]:
    """A repository that the run made is discarded as any .git is, and so stays with the run."""
    for place in strays[:_SHOWN]:
        is_litter = not LITTER.isdisjoint(place.split("/")) or any(
            files.stat(join(folder, VIRTUALENV_MARK)) for folder in ancestors(place)
        )
        if not is_litter:
            yield f"a new repository never lands: the commits of {place} stay in {files.root}/{place}"


def _keep_new_submodules(git_dir: Tree, kept: str) -> Iterator[str]:
    """Git puts their repositories inside the scratch .git, which is about to go."""
    if (status := git_dir.stat("modules")) and stat.S_ISDIR(status.st_mode):
        from sandboxrun.git.commits import make_durable

        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.chmod(f"{git_dir.root}/modules", 0o700)
        os.rename(f"{git_dir.root}/modules", kept)
        make_durable(kept)
        yield f"a new repository never lands: the commits of new submodules stay in {kept}"


def _keep_commits(
    checkout: Checkout, baseline: GitBaseline, git_dir: Tree, ended: refs.RefFiles, folder: str
) -> Iterator[Finding]:
    from sandboxrun.git.commits import extract_commits

    where = baseline.path and f" in {baseline.path}"
    try:
        found = extract_commits(checkout, baseline, git_dir, ended, folder)
    except GitError as error:
        message = f"the commits{where} cannot be read, and lie in {folder}: {error.cause}"
        yield Finding("builtin.history", "hold", message)
        return
    if not found.descends:
        message = f"ends{where} on a commit that does not descend from the one it started on"
        yield Finding("builtin.history", "hold", message)
