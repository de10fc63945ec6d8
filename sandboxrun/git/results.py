"""What the command did with git: its new commits are kept with the run, and undoing the user's work becomes a hold."""

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors, join, name_of, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.git import refs
from sandboxrun.git.scratch import ORIGIN, GitBaseline
from sandboxrun.judge.builtin import LITTER, MAX_PATH_BYTES, VIRTUALENV_MARK
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.git import Checkout, GitError
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository

_SHOWN = 3
_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace")
_MAX_PATHSPECS = 200
_MAX_BYTES = 1 << 26


def collect_git_results(
    repository: Repository, run: RunFolder, changes: Sequence[Change], commands: Sequence[Sequence[str]] | None
) -> tuple[list[Finding], list[str]]:
    """Keep the new commits, and return the holds and the notes. No process starts unless the command used git.

    `commands` are all the programs that ran. After a crash we cannot tell which git commands ran, so with None we
    assume that one of them was a reset.
    """
    calls, findings, notes = _git_calls(commands or ()), list[Finding](), list[str]()
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    new_gits = [c.path for c in changes if name_of(c.path) == ".git" and c.after and c.after.kind == "dir"]
    with Tree(run.files) as files:
        for number, baseline in enumerate(stored.load(run.git_baselines, list[GitBaseline])):
            if not (checkout := checkouts.get(baseline.path)):
                continue
            ended, was_read = baseline.refs, True
            if place := _find_scratch(files, baseline, new_gits):
                os.chmod(f"{files.root}/{place}", 0o700)
                with Tree(f"{files.root}/{place}") as git_dir:
                    ended, config = refs.written_refs(git_dir), git_dir.stat("config")
                    was_read = config is None or config.st_atime_ns > 0
                    if ended != baseline.refs:
                        findings += _keep_commits(checkout, baseline, git_dir, ended, f"{run.commits}/{number}")
                    notes += _keep_new_submodules(git_dir, f"{run.commits}/{number}-modules")
            if calls or was_read or ended != baseline.refs:
                has_stashed = not _stashes(ended) <= _stashes(baseline.refs)  # and has not popped the stash
                usage = _GitUsage(resets=True, cleans=True) if has_stashed or not commands else _usage_of(calls)
                findings += _uncommitted_holds(repository.path, checkout, files, changes, usage)
        return findings, [*notes, *_new_git_notes(files, new_gits)]


class _GitUsage(Struct, frozen=True):
    """Which kinds of uncommitted work the command's git calls could have discarded."""

    resets: bool = False  # changes to tracked files
    cleans: bool = False  # untracked files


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


def _git_calls(commands: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """Return the subcommand and arguments of each command that is git."""
    calls = []
    for argv in commands:
        if argv and argv[0].rpartition("/")[2] == "git":
            at = 1
            while at < len(argv) and argv[at].startswith("-"):
                at += 2 if argv[at] in _OPTIONS_WITH_VALUE else 1
            calls.append(argv[at:] or [""])
    return calls


def _usage_of(calls: Sequence[Sequence[str]]) -> _GitUsage:
    """Find out what the calls could have discarded. Those that `git stash` itself makes do not count."""
    own = [call for call in calls if "--no-recurse-submodules" not in call and ":/" not in call[3:]]
    return _GitUsage(resets=any(map(_resets, own)), cleans=any(call[0] == "clean" for call in own))


def _resets(call: Sequence[str]) -> bool:
    name, words = call[0], set(call[1:])
    if name in ("checkout", "switch", "reset") and words & {"-f", "--force", "--discard-changes", "--hard"}:
        return True
    return (name == "checkout" and not words & {"-b", "-B"}) or (name == "restore" and "--staged" not in words)


def _undoes(known: bytes | None, mine: bytes | None, result: bytes | None, usage: _GitUsage) -> bool:
    """Tell whether the result goes back from the user's file to a version that git knows. None means no file."""
    if result is None or known is None:
        return usage.resets and result is None and known is None
    if result == known:
        return mine != known or usage.resets
    # The file was reset and then edited if nothing that the user added is left, and all that they removed is back.
    before, user, after = (set((text or b"").splitlines()) for text in (known, mine, result))
    return usage.resets and before != user and after.isdisjoint(user - before) and before - user <= after


def _uncommitted_holds(
    repo: str, checkout: Checkout, files: Tree, changes: Sequence[Change], usage: _GitUsage
) -> Iterator[Finding]:
    """Hold each change of the checkout that would undo the user's work. `files` has what the command wrote."""
    by_path = {
        relative_to(change.path, checkout.path): change
        for change in changes
        if change.kind != "dir" and not change.stale and change.path.startswith(join(checkout.path, ""))
    }
    found = checkout.dirty(list(by_path) if len(by_path) <= _MAX_PATHSPECS else ()) if by_path else {}
    dirty = {by_path[path]: ids for path, ids in found.items() if path in by_path}
    contents = iter(checkout.contents([id_ for ids in dirty.values() for id_ in ids]))
    with Tree(repo) as tree:
        for change, ids in dirty.items():
            versions = [next(contents) for _ in ids]
            if _is_undone(tree, files, change, versions, usage):
                yield Finding("builtin.uncommitted", "hold", "would undo your uncommitted work", change.path)


def _is_undone(repo: Tree, files: Tree, change: Change, versions: list[bytes | None], usage: _GitUsage) -> bool:
    if not versions:  # the file is untracked
        return usage.cleans and change.after is None
    try:
        mine = _content(repo, change.path, change.before)
        result = _content(files, change.path, change.after)
    except OSError:  # what cannot be compared counts as undone by any command that resets
        return usage.resets
    return any(_undoes(version, mine, result, usage) for version in versions)


def _content(tree: Tree, path: str, entry: Entry | None) -> bytes | None:
    if entry is None or entry.kind == "dir":
        return None
    if entry.kind == "symlink":
        return os.fsencode(entry.content)
    if (content := tree.read(path, _MAX_BYTES)) is None:
        raise OSError(f"{path} cannot be compared")
    return content
