"""Evaluating the commits that a run made. Each is judged by itself, since a branch keeps what a later one undoes."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from sandboxrun.checks.command import CheckSandbox
from sandboxrun.evaluation.evaluate import Proposal, evaluate, judge_paths
from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors, join
from sandboxrun.fs.tree import Tree
from sandboxrun.git.commits import KeptCommits, load_commits, open_commits
from sandboxrun.git.filters import judge_encoding
from sandboxrun.git.refs import short_name
from sandboxrun.git.trees import CommitReader, CommitTree, empty_folders
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import SECRET_RULE, Finding, any_with, refused_paths
from sandboxrun.judge.verdict import Verdict, merged
from sandboxrun.repo.edits import FOLDER_MODE, between
from sandboxrun.repo.git import Git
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
    *,
    following: bool = False,
) -> Verdict:
    """Return the verdict on `files` with the findings on the run's commits added.

    The new files in the commits count against the quotas too, unless `is_charged` says that they have been counted. The
    commands of checks run once for each branch, on its last commit. Everything else judges every commit. With
    `following`, only the commits that can land count, and so does each move of a reference.
    """
    has_commands = sandbox and any(rule.value.run for rule in repository.policy.checks)
    first_seen: dict[Finding, str] = {}  # with the words that say where
    verdict, secrets = Verdict(), dict[Finding, str]()
    for kept, checkout, git in open_commits(repository, run):
        with Tree(repository.path) as tree, Tree(tempfile.mkdtemp(dir=run.scratch)) as scratch:
            reader = CommitReader(git, checkout, WorkingTree(tree), scratch)
            judge_range = partial(_evaluate_range, repository, reader, kept, following)
            landing = {commit.id for commit in (kept.followed if following else kept.commits)}
            branch_points: dict[str | None, str | None] = {}
            for commit in kept.commits:
                parent = next(iter(kept.parents_of(commit)), None)
                branch_points[commit.id] = branch_points.get(parent, parent)
                own = judge_range(parent, commit.id, None)
                found = (*own.findings, *_scan_texts(repository, git, commit.id, commit.tip))
                secrets = {f: f"in commit {commit.id[:7]}" for f in found if f.rule == SECRET_RULE} | secrets
                if commit.id in landing:
                    verdict = merged(verdict, Verdict(creations=own.creations))
                    first_seen |= {each: f"in commit {commit.id[:7]}" for each in found if each not in first_seen}
            for where, findings in _judge_refs(repository, git, kept, judge_range) if following else ():
                first_seen |= {each: where for each in findings if each not in first_seen}
                secrets = {each: where for each in findings if each.rule == SECRET_RULE} | secrets
            if not has_commands or any_with("refuse", (*files.findings, *first_seen)):
                continue
            for tip in dict.fromkeys([*kept.tips.values(), *(kept.targets.values() if following else ())]):
                own = judge_range(branch_points[tip], tip, sandbox) if tip in landing else Verdict()
                verdict = merged(verdict, Verdict(checked=own.checked))
                first_seen |= {each: f"in commit {tip[:7]}" for each in own.findings if each not in first_seen}
    left_out = {f"in commit {id_[:7]}" for id_ in _not_followed(run)} if following else set()
    earlier = [f for f in _stored_secrets(run, _located(secrets)) if f.message.partition(":")[0] not in left_out]
    creations = {key: tuple(c for c in new if not is_charged(c.path)) for key, new in verdict.creations.items()}
    findings = tuple(dict.fromkeys((*_located(first_seen), *earlier)))
    return merged(files, replace(verdict, findings=findings, creations=creations))


def _located(findings: Mapping[Finding, str]) -> list[Finding]:
    return [replace(each, message=f"{where}: {each.message}") for each, where in findings.items()]


def _not_followed(run: RunFolder) -> set[str]:
    return {commit.id for kept in load_commits(run) for commit in set(kept.commits).difference(kept.followed)}


def _judge_refs(
    repository: Repository, git: Git, kept: KeptCommits, judge_range: Callable[[str | None, str, None], Verdict]
) -> Iterator[tuple[str, Sequence[Finding]]]:
    """Judge the name of each branch and tag, each tag's message, and the whole difference that each move makes."""
    moves: dict[tuple[str | None, str], str] = {
        (old, new): ref
        for ref, (old, new) in kept.refs.items()
        if ref.startswith("refs/heads/") and old and git.descends(new, old)
    }
    start = kept.stand_in or kept.head
    if kept.last and kept.last != start and (kept.descends or kept.heads[0] != kept.heads[1]):
        moves.setdefault((start, kept.last), "HEAD")
    single = {(next(iter(kept.parents_of(commit)), None), commit.id) for commit in kept.commits}
    for old, new in moves.keys() - single:
        yield f"in moving {short_name(moves[old, new])}", judge_range(old, new, None).findings
    for ref, (_, new) in kept.refs.items():
        tag = new if new != kept.targets[ref] else None
        findings = _scan_texts(repository, git, tag, ref)
        if tag and b"\ntype commit\n" not in (git.contents([tag])[0] or b"")[:100]:
            findings.append(Finding("builtin.history", "refuse", "it is a tag of another tag"))
        yield "in a tag" if ref.startswith("refs/tags/") else "in a branch", findings


def _evaluate_range(
    repository: Repository,
    reader: CommitReader,
    kept: KeptCommits,
    following: bool,
    old: str | None,
    new: str,
    sandbox: CheckSandbox | None,
) -> Verdict:
    """Judge the difference between two commits, by the rules for files and by those for commits alone."""
    with_folders = between(reader.git, old, new, "-t")
    edits = [edit for edit in with_folders if FOLDER_MODE not in (edit.old_mode, edit.mode)]
    for edit in edits:
        if builtin.is_too_deep(path := join(kept.path, edit.path)):
            return Verdict(findings=(Finding("builtin.limit", "refuse", builtin.TOO_DEEP, path),))
    if named := [join(kept.path, edit.path) for edit in edits if edit.id in kept.withheld]:
        message = "it has the content of a hidden file"
        return Verdict(findings=tuple(Finding("builtin.hidden", "refuse", message, path) for path in named))
    if empty := empty_folders(with_folders):  # no listing of files shows them, or their names
        return Verdict(findings=(Finding("builtin.history", "refuse", "an empty folder", join(kept.path, empty[0])),))
    patch = reader.patch(edits)
    parent = CommitTree(reader, old, (edit.path for edit in edits))
    proposal = Proposal(ChangeSet(tuple(patch.changes)), patch.files, parent)
    verdict = evaluate(repository, proposal, sandbox)
    findings = [
        Finding("write.discard", "refuse", "a path that never lands", change.path)
        for change in (*verdict.discarded, *verdict.litter)
    ]
    findings += _discarded_additions(repository, proposal, findings) if following else []
    findings += judge_encoding(reader.checkout, edits)
    unseen = {place for path in kept.hidden for place in (path, *ancestors(path))}
    replacing = {join(kept.path, edit.path) for edit in edits if edit.path in unseen} - refused_paths(verdict.findings)
    findings += [Finding("builtin.hidden", "refuse", "takes the place of a hidden path", p) for p in sorted(replacing)]
    return replace(verdict, findings=(*verdict.findings, *findings))


def _discarded_additions(repository: Repository, proposal: Proposal, refusals: list[Finding]) -> list[Finding]:
    """Hold each path that a commit adds although it would be discarded as a file."""
    added = tuple(change for change in proposal.change_set.changes if change.op == "add")
    verdict, refused = judge_paths(repository, Proposal(ChangeSet(added), proposal.files)), refused_paths(refusals)
    paths = (change.path for change in (*verdict.discarded, *verdict.litter) if change.path not in refused)
    return [Finding("write.discard", "hold", "adds a path that git ignores or the policy discards", p) for p in paths]


def _scan_texts(repository: Repository, git: Git, id_: str | None, name: str) -> list[Finding]:
    """Search a commit's or a tag's own object, and the name of its reference, for secrets."""
    message = (git.contents([id_])[0] if id_ else None) or b""
    texts = [whole_segment("", os.fsencode(name), "the branch's name"), whole_segment("", message, "the message")]
    findings = scan_content(repository.known_secrets, texts, lambda _: (), repository.is_tracked)
    return [finding for finding in findings if finding.rule == SECRET_RULE]


def _stored_secrets(run: RunFolder, secrets: list[Finding]) -> list[Finding]:
    """Return the secrets that the first evaluation found. Whoever lands the commits later may not know their values."""
    if os.path.exists(run.commit_secrets):
        return stored.load(run.commit_secrets, list[Finding])
    if secrets:
        stored.save(run.commit_secrets, secrets)
    return secrets
