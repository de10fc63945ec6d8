"""What the command did with git: keeping its new commits with the run, and saying what will not land."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.paths import ancestors, join, name_of, parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.git import refs
from sandboxrun.git.scratch import ORIGIN, GitBaseline, load_git_baselines
from sandboxrun.judge.builtin import LITTER, MAX_PATH_BYTES, VIRTUALENV_MARK
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.git import Checkout, GitError
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.git.commits import extract_commits, make_durable, not_descending
lazy from sandboxrun.git.working_files import review_files

_SHOWN = 3
_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")


def collect_git_results(
    repository: Repository,
    run: RunFolder,
    change_set: ChangeSet,
    commands: Sequence[Sequence[str]] | None,
    *,
    review: bool = True,
) -> tuple[ChangeSet, list[str]]:
    """Keep the new commits with the run. Return the changes with any holds that git's use adds, and notes.

    `commands` are all the programs that ran. After a crash we cannot tell which git commands ran, so with None we
    assume that one of them was a reset. Without `review`, git did not write the files, so they are left alone.
    """
    calls, notes = git_calls(commands or ()), list[str]()
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    new_gits = [c.path for c in change_set.changes if name_of(c.path) == ".git" and c.after and c.after.kind == "dir"]
    with Tree(run.files) as files:
        for number, baseline in enumerate(load_git_baselines(run)):
            if not (checkout := checkouts.get(baseline.path)):
                continue
            ended, was_read = baseline.refs, True
            if place := _find_scratch(files, baseline, new_gits):
                os.chmod(f"{files.root}/{place}", 0o700)
                with Tree(f"{files.root}/{place}") as git_dir:
                    ended, config = refs.written_refs(git_dir), git_dir.stat("config")
                    was_read = config is None or config.st_atime_ns > 0
                    if refs.differ(ended, baseline.refs):
                        folder = f"{run.commits}/{number}"
                        holds, tags = _keep_commits(repository.policy, checkout, baseline, git_dir, ended, folder)
                        change_set = replace(change_set, findings=(*change_set.findings, *holds))
                        notes += tags
                    if repository.policy.git.value == "follow":
                        change_set = replace(
                            change_set, findings=(*change_set.findings, *_unfinished(checkout, git_dir))
                        )
                    notes += _keep_new_submodules(git_dir, f"{run.commits}/{number}-modules")
            if review and (calls or was_read or refs.differ(ended, baseline.refs)):
                has_stashed = not _stashes(ended) <= _stashes(baseline.refs)  # and has not popped the stash
                change_set = review_files(
                    repository, checkout, run, change_set, calls if commands and not has_stashed else None
                )
        change_set = replace(change_set, left_out=change_set.left_out.union(_new_worktrees(files, change_set)))
        return change_set, [*notes, *_new_git_notes(files, new_gits)]


def _unfinished(checkout: Checkout, git_dir: Tree) -> list[Finding]:
    """Hold a run that ends in the middle of a merge or the like, which git on the host could not finish."""
    names = [
        name for name in refs.OPERATIONS if git_dir.stat(name) and not os.path.exists(f"{checkout.git_dir}/{name}")
    ]
    where = checkout.path and f" in {checkout.path}"
    return [
        Finding("builtin.history", "hold", f"leaves {refs.OPERATIONS[name]} unfinished{where}") for name in names[:1]
    ]


def is_worktree(files: Tree, folder: str) -> bool:
    return bool(re.fullmatch(rb"gitdir: .*\.git/worktrees/[^/]+", files.read(f"{folder}/.git", MAX_PATH_BYTES) or b""))


def _new_worktrees(files: Tree, change_set: ChangeSet) -> Iterator[str]:
    """Yield the new folders that are worktrees, or were until the command removed them."""
    new = {change.path for change in change_set.changes if change.op == "add"}
    gone = {touch.path for touch in change_set.touches if touch.is_new} - new
    yield from (parent_of(path) for path in gone if name_of(path) == ".git" and parent_of(path) in gone)
    for path in (path for path in new if name_of(path) == ".git" and parent_of(path) in new):
        if is_worktree(files, parent_of(path)):
            yield parent_of(path)


def _stashes(references: refs.RefFiles) -> set[str]:
    return set(references.get(refs.STASHES, "").splitlines())


def _find_scratch(files: Tree, baseline: GitBaseline, new_gits: list[str]) -> str | None:
    """Return where a scratch .git is now. If the command moved it, also remove it from `new_gits`."""
    place = join(baseline.path, ".git")
    for candidate in (place, *new_gits) if baseline.path else ():
        with log.best_effort(f"read {candidate}/{ORIGIN}"):
            if files.read(f"{candidate}/{ORIGIN}", MAX_PATH_BYTES) == os.fsencode(baseline.path):
                place = candidate
                break
    if place in new_gits:
        new_gits.remove(place)
    return place if files.is_folder(place) else None


def _new_git_notes(files: Tree, new_gits: list[str]) -> Iterator[str]:
    """Yield a note for each repository that the run made. Like any .git it is discarded, and stays with the run."""
    for place in new_gits[:_SHOWN]:
        marks = (files.stat(join(folder, VIRTUALENV_MARK)) for folder in ancestors(place))
        if LITTER.isdisjoint(place.split("/")) and not any(marks):
            yield f"a new repository never lands: the commits of {place} stay in {files.root}/{place}"


def _keep_new_submodules(git_dir: Tree, kept: str) -> Iterator[str]:
    """Move the repositories of new submodules out of the scratch .git, which is about to be deleted."""
    if git_dir.is_folder("modules"):
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        os.chmod(f"{git_dir.root}/modules", 0o700)
        os.rename(f"{git_dir.root}/modules", kept)
        make_durable(kept)
        yield f"a new repository never lands: the commits of new submodules stay in {kept}"


def _keep_commits(
    policy: Policy, checkout: Checkout, baseline: GitBaseline, git_dir: Tree, ended: refs.RefFiles, folder: str
) -> tuple[list[Finding], list[str]]:
    """Return the holds on the history, and the notes on tags."""
    where = baseline.path and f" in {baseline.path}"
    try:
        found = extract_commits(checkout, baseline, git_dir, ended, folder)
    except GitError as error:
        message = f"the commits{where} cannot be read, and lie in {folder}: {error.cause}"
        return [Finding("builtin.history", "hold", message)], []
    if policy.git.value == "follow":  # both then depend on what can follow
        return [], []
    return [] if found.descends else [not_descending(baseline.path)], list(found.tag_notes())


def git_calls(commands: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """Return the subcommand and arguments of each command that is git."""
    calls = []
    for argv in commands:
        if argv and argv[0].rpartition("/")[2] == "git":
            at = 1
            while at < len(argv) and argv[at].startswith("-"):
                at += 2 if argv[at] in _OPTIONS_WITH_VALUE else 1
            calls.append(argv[at:] or [""])
    return calls
