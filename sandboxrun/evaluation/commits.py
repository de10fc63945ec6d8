"""Evaluating the commits that a run made. Each is judged by itself, since a branch keeps what a later one undoes."""

import os
import tempfile
from collections.abc import Callable

from msgspec.structs import replace

from sandboxrun.checks.command import CheckSandbox
from sandboxrun.evaluation.evaluate import Proposal, evaluate
from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors, join
from sandboxrun.fs.tree import Tree
from sandboxrun.git.commits import Commit, KeptCommits, open_commits
from sandboxrun.git.filters import judge_encoding
from sandboxrun.git.trees import CommitReader, CommitTree
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import SECRET_RULE, Finding, any_with, refused_paths
from sandboxrun.judge.verdict import Verdict, merged
from sandboxrun.repo.git import Git, between
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.scan import scan_content, whole_segment
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import WorkingTree


def evaluate_commits(
    repository: Repository,
    run: RunFolder,
    files: Verdict,
    sandbox: CheckSandbox | None,
    is_charged: Callable[[str], bool] = lambda _: False,
) -> Verdict:
    """Add the findings on all commits, and the new files that no quota `is_charged` for yet, to the verdict on `files`.

    The commands of checks run once for each branch, on its last commit. Everything else judges every commit.
    """
    has_commands = sandbox and any(rule.value.run for rule in repository.policy.checks)
    first_seen: dict[Finding, str] = {}
    verdict = Verdict()
    for kept, checkout, git in open_commits(repository, run):
        with Tree(repository.path) as tree, Tree(tempfile.mkdtemp(dir=run.scratch)) as scratch:
            reader = CommitReader(git, checkout, WorkingTree(tree), scratch)
            branch_points: dict[str | None, str | None] = {}
            for commit in kept.commits:
                parent = next(iter(kept.parents_of(commit)), None)
                branch_points[commit.id] = branch_points.get(parent, parent)
                own = _evaluate_range(repository, reader, kept, parent, commit.id, None)
                verdict = merged(verdict, Verdict(creations=own.creations))
                for finding in (*own.findings, *_scan_texts(repository, git, commit)):
                    first_seen.setdefault(finding, commit.id)
            if not has_commands or any_with("refuse", (*files.findings, *first_seen)):
                continue
            for tip in kept.tips.values():
                own = _evaluate_range(repository, reader, kept, branch_points[tip], tip, sandbox)
                verdict = merged(verdict, Verdict(checked=own.checked))
                for finding in own.findings:
                    first_seen.setdefault(finding, tip)
    findings = [replace(each, message=f"in commit {id_[:7]}: {each.message}") for each, id_ in first_seen.items()]
    creations = {key: tuple(c for c in new if not is_charged(c.path)) for key, new in verdict.creations.items()}
    return merged(files, replace(verdict, findings=_with_earlier_secrets(run, findings), creations=creations))


def _evaluate_range(
    repository: Repository,
    reader: CommitReader,
    kept: KeptCommits,
    old: str | None,
    new: str,
    sandbox: CheckSandbox | None,
) -> Verdict:
    edits = between(reader.git, old, new)
    for edit in edits:
        if builtin.is_too_deep(path := join(kept.path, edit.path)):
            return Verdict(findings=(Finding("builtin.limit", "refuse", builtin.TOO_DEEP, path),))
    if named := [join(kept.path, edit.path) for edit in edits if edit.id in kept.withheld]:
        message = "it has the content of a hidden file"
        return Verdict(findings=tuple(Finding("builtin.hidden", "refuse", message, path) for path in named))
    patch = reader.patch(edits)
    proposal = Proposal(ChangeSet(tuple(patch.changes)), patch.files, CommitTree(reader, old))
    verdict = evaluate(repository, proposal, sandbox)
    findings = [
        Finding("write.discard", "refuse", "a path that never lands", change.path)
        for change in (*verdict.discarded, *verdict.litter)
    ]
    findings += judge_encoding(reader.checkout, edits)
    unseen = {place for path in kept.hidden for place in (path, *ancestors(path))}
    replacing = {join(kept.path, edit.path) for edit in edits if edit.path in unseen} - refused_paths(verdict.findings)
    findings += [Finding("builtin.hidden", "refuse", "takes the place of a hidden path", p) for p in sorted(replacing)]
    return replace(verdict, findings=(*verdict.findings, *findings))


def _scan_texts(repository: Repository, git: Git, commit: Commit) -> list[Finding]:
    message = git.contents([commit.id])[0] or b""
    texts = [whole_segment("", os.fsencode(commit.tip), "the branch's name"), whole_segment("", message, "the message")]
    findings = scan_content(repository.known_secrets, texts, lambda _: (), repository.is_tracked)
    return [finding for finding in findings if finding.rule == SECRET_RULE]


def _with_earlier_secrets(run: RunFolder, findings: list[Finding]) -> tuple[Finding, ...]:
    """Store the secrets that were found, since whoever lands the commits later may not know their values."""
    if os.path.exists(run.commit_secrets):
        return tuple(dict.fromkeys((*findings, *stored.load(run.commit_secrets, list[Finding]))))
    if secrets := [finding for finding in findings if finding.rule == SECRET_RULE]:
        stored.save(run.commit_secrets, secrets)
    return tuple(findings)
