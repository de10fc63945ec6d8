"""Git inside a run: the scratch folders before it, and what became of them."""

import os
import stat
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sandboxrun.errors import HostError
from sandboxrun.fs import stored
from sandboxrun.fs.mounts import Bind
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.undoing import Usage, git_calls, usage_of
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.patterns import is_within
from sandboxrun.workspace.git import refs
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.git.scratch import Outset, Site, make_scratch_gits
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
    checkouts = {checkout.path: checkout for checkout in scene.checkouts}
    with Tree(scene.run.files) as files:
        for number, outset in enumerate(stored.load(scene.run.outsets, list[Outset])):
            place, checkout = join(outset.path, ".git"), checkouts.get(outset.path)
            status, ended, was_read = files.stat(place), outset.refs, True
            if checkout and status and stat.S_ISDIR(status.st_mode):
                os.chmod(f"{files.root}/{place}", 0o700)
                with Tree(f"{files.root}/{place}") as git_dir:
                    ended, config = refs.written_refs(git_dir), git_dir.stat("config")
                    was_read = config is None or config.st_atime_ns > 0
                    if ended != outset.refs:
                        findings += _keep_commits(scene, checkout, outset, git_dir, ended, number)
            if checkout and (calls or was_read or ended != outset.refs):
                stashes = set(ended.get(refs.STASHES, "").split("\n")) - set(
                    outset.refs.get(refs.STASHES, "").split("\n")
                )
                findings += _undone(scene, checkout, files, change_set, usage_of(calls, has_stashed=bool(stashes)))
    return replace(change_set, findings=tuple(findings))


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
        if change.kind != "dir" and not change.stale and is_within(change.path, checkout.path)
    }
    if changes:
        with Tree(scene.survey.repo) as repo:
            for path in undone(checkout, repo, files, changes, usage):
                yield Finding("builtin.uncommitted", "hold", "would undo your uncommitted work", path)
