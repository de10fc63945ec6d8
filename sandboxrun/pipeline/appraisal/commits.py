"""The commits that are kept with a run: naming them, judging each, and landing them on branches."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from sandboxrun.errors import HostError
from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, Entry, tree_order
from sandboxrun.judge.deletes import deletion_limit, judge_deletes
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import judge
from sandboxrun.pipeline.appraisal.commit_secrets import secrets_in
from sandboxrun.pipeline.auditing.trail import record
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.patterns import ancestors
from sandboxrun.store.report import NewCommit, Report
from sandboxrun.store.runs import Run
from sandboxrun.workspace.git.edits import ABSENT, LINK, Edit
from sandboxrun.workspace.git.harvest import Commit, Harvest, own_repository
from sandboxrun.workspace.git.host import Checkout, Git
from sandboxrun.workspace.git.replay import edits_of, replay
from sandboxrun.workspace.listing import join


def named(run: Run, *, landed: bool = False) -> tuple[NewCommit, ...]:
    return tuple(
        NewCommit(c.id, c.subject, c.tip, harvest.path, _branches(run, harvest)[c.tip] if landed else None)
        for harvest in _harvests(run)
        for c in harvest.commits
    )


def findings(scene: Scene) -> Iterator[Finding]:
    """Each commit is judged by itself, since the branch keeps what a later one takes back."""
    for harvest, _, git in _opened(scene):
        earlier: dict[str, Entry | None] = {}
        for commit in harvest.commits:
            for finding in _appraise(scene, git, harvest, commit, earlier):
                yield _blamed(commit, finding)
    if os.path.exists(scene.run.commit_secrets):
        yield from stored.load(scene.run.commit_secrets, list[Finding])


def remember_secrets(scene: Scene) -> None:
    """Whoever lands the commits later may not know the values that this run knows."""
    found = [
        _blamed(commit, finding)
        for harvest, _, git in _opened(scene)
        for commit in harvest.commits
        for finding in secrets_in(scene, git, harvest.path, commit, edits_of(git, harvest, commit))
    ]
    if found:
        stored.save(scene.run.commit_secrets, found)


def _blamed(commit: Commit, finding: Finding) -> Finding:
    return replace(finding, message=f"in commit {commit.id[:7]}: {finding.message}")


def _appraise(
    scene: Scene, git: Git, harvest: Harvest, commit: Commit, earlier: dict[str, Entry | None]
) -> Iterator[Finding]:
    edits = edits_of(git, harvest, commit)
    changes = sorted((_change(git, harvest.path, edit) for edit in edits), key=tree_order)
    with Tree(scene.survey.repo) as repo:
        facts = scene.facts(repo, changes, ())
        # All that is in a commit lands with it, so nothing there counts as discarded.
        as_committed = replace(
            facts,
            tracked={change.path for change in changes},
            lookup=lambda path: earlier[path] if path in earlier else facts.lookup(path),
        )
        verdict = judge(scene.rules, as_committed, ChangeSet(tuple(changes)))
    yield from verdict.findings
    yield from secrets_in(scene, git, harvest.path, commit, edits)
    yield from judge_deletes(deletion_limit(scene.rules.policy), changes)
    for change in (*verdict.discarded, *verdict.litter):
        yield Finding("write.discard", "refuse", "a path that is never promoted", change.path)
    unseen = {place for path in harvest.hidden for place in (path, *ancestors(path))}
    blamed = {finding.path for finding in verdict.findings if finding.action == "refuse"}
    for path in sorted({join(harvest.path, edit.path) for edit in edits if edit.path in unseen} - blamed):
        yield Finding("builtin.hidden", "refuse", "takes the place of a hidden path", path)
    earlier.update((change.path, change.after) for change in changes)


def _change(git: Git, top: str, edit: Edit) -> Change:
    def entry(mode: str, id_: str) -> Entry | None:
        if mode == LINK:
            return Entry("symlink", 0o777, content=os.fsdecode(git.contents([id_])[0] or b""))
        return None if mode == ABSENT else Entry("file", int(mode, 8) & 0o777, content=id_)

    return Change(join(top, edit.path), entry(edit.old_mode, edit.old_id), entry(edit.mode, edit.id))


def land(scene: Scene, report: Report) -> Report:
    """The record comes first, since nothing lands without one."""
    opened = list(_opened(scene))
    report = replace(report, outcome="promoted", exit_code=0, commits=named(scene.run, landed=True))
    record(scene.caller, scene.run.state, "commits", report)
    for harvest, checkout, git in opened:
        replay(git, checkout, harvest, _branches(scene.run, harvest))
    return report


def _branches(run: Run, harvest: Harvest) -> dict[str, str]:
    """The first tip, which is HEAD's if that has new commits, gets the plain name."""
    return {
        tip: f"sandboxrun/{run.id}" + (f"-{tip}" if number or tip.startswith("stash") else "")
        for number, tip in enumerate(harvest.tips)
    }


def _harvests(run: Run) -> list[Harvest]:
    names = filter(str.isdigit, os.listdir(run.commits))  # the other folders hold what the command wrote
    files = (f"{run.commits}/{name}/harvest.json" for name in sorted(names))
    return [stored.load(file, Harvest) for file in files if os.path.exists(file)]


def _opened(scene: Scene) -> Iterator[tuple[Harvest, Checkout, Git]]:
    checkouts = {checkout.path: checkout for checkout in scene.checkouts}
    for harvest in _harvests(scene.run):
        if (checkout := checkouts.get(harvest.path)) is None:
            place = os.path.join(scene.survey.repo, harvest.path)
            raise HostError(f"{place} is no longer a git repository", "restore it, or apply without --commits")
        yield harvest, checkout, own_repository(checkout, f"{scene.run.commits}/{harvest.folder}", checkout.stores[:1])
