"""Git inside a run: the scratch folders before it, and what became of them."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.errors import HostError
from sandboxrun.fs import stored
from sandboxrun.fs.mounts import Bind
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.undoing import Usage, git_calls, usage_of
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.builtin import LITTER, MAX_PATH_BYTES, VIRTUALENV_MARK
from sandboxrun.policy.patterns import ancestors
from sandboxrun.sandbox.programs import MAX_RECORDED
from sandboxrun.workspace.git import refs
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.git.scratch import ORIGIN, Outset, Site, make_scratch_gits
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.space import Workspace

_SHOWN = 3


def scratch_gits(scene: Scene, workspace: Workspace) -> list[Bind]:
    run, environ = scene.run, scene.caller.environ
    site = Site(
        scene.survey, scene.rules, scene.checkouts, environ, workspace.files, run.scratch, run.repo_folder, scene.inside
    )
    outsets, mounts = make_scratch_gits(site)
    stored.save(run.outsets, outsets, sync=False)
    notes = [_why_cut(scene, outset) for outset in outsets if outset.view.is_cut]
    scene.notes.extend([note for note in notes if note not in scene.notes])
    return mounts


def _why_cut(scene: Scene, outset: Outset) -> str:
    note = f"git showed a one-commit history{outset.path and f' in {outset.path}'}: "
    if outset.view.cause:
        return note + outset.view.cause
    paths = [join(outset.path, path) for path in outset.view.hidden]
    note += f"the index or the history holds the hidden {', '.join(paths[:_SHOWN])}{', …' * (len(paths) > _SHOWN)}"
    if fixtures := [path for path in paths if not scene.rules.hide.match(path)][: 4 * _SHOWN]:
        listed = (
            path if path.replace("/", "").replace(".", "").isalnum() else stored.to_json(path) for path in fixtures
        )
        note += f". For a harmless fixture, add to the policy: reveal: [{', '.join(listed)}]"
    return note


def conclude(scene: Scene, change_set: ChangeSet, commands: Sequence[Sequence[str]] = ()) -> ChangeSet:
    """Keeps the new commits with the run, and adds the holds. No process starts unless the command used git."""
    calls, findings = git_calls(commands), list(change_set.findings)
    is_record_whole = 0 < len(commands) < MAX_RECORDED
    checkouts = {checkout.path: checkout for checkout in scene.checkouts}
    strays = [change.path for change in change_set.changes if _is_new_git(change)]
    with Tree(scene.run.files) as files:
        for number, outset in enumerate(stored.load(scene.run.outsets, list[Outset])):
            if not (checkout := checkouts.get(outset.path)):
                continue
            ended, was_read = outset.refs, True
            if place := _find_scratch(files, outset, strays):
                os.chmod(f"{files.root}/{place}", 0o700)
                with Tree(f"{files.root}/{place}") as git_dir:
                    ended, config = refs.written_refs(git_dir), git_dir.stat("config")
                    was_read = config is None or config.st_atime_ns > 0
                    if ended != outset.refs:
                        findings += _keep_commits(scene, checkout, outset, git_dir, ended, number)
                    _keep_new_submodules(scene, git_dir, number)
            if calls or was_read or ended != outset.refs:
                # What git was asked to do is not known without the record, so the worst is assumed.
                usage = usage_of(calls, has_stashed=not _stashes(ended) <= _stashes(outset.refs))
                findings += _undone(scene, checkout, files, change_set, usage if is_record_whole else Usage(True, True))
        scene.notes.extend(_stray_notes(files, strays))
    return replace(change_set, findings=tuple(findings))


def _is_new_git(change: Change) -> bool:
    return change.path.rpartition("/")[2] == ".git" and change.after is not None and change.after.kind == "dir"


def _stashes(references: refs.RefFiles) -> set[str]:
    return set(references.get(refs.STASHES, "").splitlines())


def _find_scratch(files: Tree, outset: Outset, strays: list[str]) -> str | None:
    """Where it ended up. One that was moved is taken off `strays`."""
    place = join(outset.path, ".git")
    for candidate in (place, *strays) if outset.path else ():
        with suppress(OSError):
            if files.read(f"{candidate}/{ORIGIN}", MAX_PATH_BYTES) == os.fsencode(outset.path):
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


def _keep_new_submodules(scene: Scene, git_dir: Tree, number: int) -> None:
    """Git puts their repositories inside the scratch .git, which is about to go."""
    if (status := git_dir.stat("modules")) and stat.S_ISDIR(status.st_mode):
        from sandboxrun.workspace.git.harvest import make_durable

        os.makedirs(scene.run.commits, exist_ok=True)
        os.chmod(f"{git_dir.root}/modules", 0o700)
        os.rename(f"{git_dir.root}/modules", kept := f"{scene.run.commits}/{number}-modules")
        make_durable(kept)
        scene.notes.append(f"a new repository never lands: the commits of new submodules stay in {kept}")


def _keep_commits(
    scene: Scene, checkout: Checkout, outset: Outset, git_dir: Tree, ended: refs.RefFiles, number: int
) -> Iterator[Finding]:
    from sandboxrun.workspace.git.harvest import harvest

    folder, where = f"{scene.run.commits}/{number}", outset.path and f" in {outset.path}"
    try:
        found = harvest(checkout, outset, git_dir, ended, folder)
    except HostError as error:
        message = f"the commits{where} cannot be read, and lie in {folder}: {error.message.partition(': ')[2]}"
        yield Finding("builtin.history", "hold", message)
        return
    if found.commits:
        stored.save(f"{folder}/harvest.json", found)
    if not found.descends:
        message = f"ends{where} on a commit that does not descend from the one it started on"
        yield Finding("builtin.history", "hold", message)


def _undone(scene: Scene, checkout: Checkout, files: Tree, change_set: ChangeSet, usage: Usage) -> Iterator[Finding]:
    from sandboxrun.workspace.git.uncommitted import undone

    changes = {
        change.path[len(checkout.path) :].lstrip("/"): change
        for change in change_set.changes
        if change.kind != "dir" and not change.stale and change.path.startswith(join(checkout.path, ""))
    }
    if changes:
        with Tree(scene.survey.repo) as repo:
            for path in undone(checkout, repo, files, changes, usage):
                yield Finding("builtin.uncommitted", "hold", "would undo your uncommitted work", path)
