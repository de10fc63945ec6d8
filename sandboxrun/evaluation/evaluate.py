"""Judging changes by their paths, their content, the policy's checks and its quotas."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.checks.command import CheckSandbox
from sandboxrun.errors import HostError, UsageError
from sandboxrun.evaluation.host_code import judge_host_code
from sandboxrun.fs.paths import is_within
from sandboxrun.fs.tree import CHUNK, Tree
from sandboxrun.judge.changes import (
    Change,
    ChangeSet,
    Entry,
    changes_under,
    changes_without,
    net_changes,
    protect_hidden,
)
from sandboxrun.judge.findings import Finding, any_with, refused_paths
from sandboxrun.judge.verdict import Verdict, judge
from sandboxrun.merging.result import Merge
from sandboxrun.policy.items import Check
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.scan import Segment, scan_content, segments, whole_segment
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import ChangedTree, Patch, TreeState, WorkingTree
lazy from sandboxrun.admission.quotas import find_creations
lazy from sandboxrun.checks.runner import run_checks
lazy from sandboxrun.git.trees import CommitTree

_CHECKED = ("write rules", "hidden paths", "links, special files and names", "files that the host or CI runs")


class Proposal(Struct, frozen=True):
    """Changes that may land if they pass. They come from a run, a kept run, a bundle or a commit."""

    change_set: ChangeSet
    files: str  # holds the new content, each file at its own path
    parent: CommitTree | None = None  # what a commit's changes apply to; all others apply to the user's files
    fetched: frozenset[str] = frozenset()  # discarded paths that a person has asked for
    bases: Patch | None = None  # the bases of conflicting files, against which the checks tell what the run changed


def merged_proposal(run: RunFolder, merge: Merge) -> Proposal:
    return Proposal(merge.change_set, run.files, bases=Patch(merge.bases, run.bases) if merge.bases else None)


def evaluate(repository: Repository, proposal: Proposal, sandbox: CheckSandbox | None) -> Verdict:
    """Judge the exact bytes that would land. The commands of checks run only with a sandbox, and never after a refusal.

    The verdict lists what the quotas count. They are charged only as the changes land.
    """
    verdict = judge_paths(repository, proposal)
    if verdict.changes:
        with Tree(repository.path) as tree:
            base = proposal.parent or WorkingTree(tree)
            changes, findings = _read_changes(repository, base, Patch(verdict.changes, proposal.files))
            findings += _judge_deletes(repository, base, changes, is_commit=bool(proposal.parent))
            findings += judge_host_code(repository, tree, base, Patch(changes, proposal.files), verdict.findings)
            findings = [*verdict.findings, *findings]
            verdict = replace(verdict, changes=changes, findings=tuple(findings), checked=(*_CHECKED, "secrets"))
            if repository.policy.checks or any(rule.value.creates for rule in repository.policy.quotas):
                verdict = _with_checks_and_quotas(repository, proposal, base, verdict, sandbox)
    log.debug(f"evaluated {len(verdict.changes):,} changes, with {len(verdict.findings):,} findings")
    return verdict


def judge_paths(repository: Repository, proposal: Proposal) -> Verdict:
    """Take only the first step of `evaluate`, which reads no content. This never permits a landing by itself."""
    change_set = proposal.change_set
    if not (change_set.changes or change_set.touches):
        return Verdict(findings=change_set.findings, checked=_CHECKED)
    with Tree(repository.path) as tree:
        facts = replace(repository.facts(tree, change_set.paths()), fetched=proposal.fetched)
        if parent := proposal.parent:
            # Everything in a commit lands with it, so nothing there counts as discarded.
            on_host = facts.lookup
            facts = replace(facts, tracked=change_set.paths(), lookup=lambda path: parent.lookup(path) or on_host(path))
        return replace(judge(repository.rules, facts, change_set), checked=_CHECKED)


def evaluate_part(
    repository: Repository, run: Run, merge: Merge, sandbox: CheckSandbox, only: Sequence[str], only_allowed: bool
) -> Verdict:
    """Judge the waiting changes: those at the paths in `only`, or with `only_allowed` the largest part that passes."""
    change_set, fetched = protect_hidden(merge.change_set, repository.survey.private), frozenset[str]()
    # Where the scan gave up, no change is listed, so the folders above such a path are incomplete.
    unscanned = {f.path: f for f in change_set.findings if f.rule == "builtin.limit" and f.path}
    if only:
        tops = {_chosen_path(repository, run, change_set.changes, path) for path in only}
        whole = judge_paths(repository, Proposal(change_set, run.files))
        fetched = frozenset(tops & {*(change.path for change in whole.discarded), *whole.left_behind})
        change_set = _reduced(change_set, changes_under(change_set.changes, tops))
        incomplete = (finding for path, finding in unscanned.items() if any(is_within(path, top) for top in tops))
        change_set = replace(change_set, findings=(*change_set.findings, *incomplete))
    elif only_allowed:
        change_set = _reduced(change_set, changes_without(change_set.changes, unscanned))
    while True:
        verdict = evaluate(
            repository, replace(merged_proposal(run, merge), change_set=change_set, fetched=fetched), sandbox
        )
        _check_digests(run, change_set.changes, verdict.changes)
        refused = refused_paths(verdict.findings) if only_allowed else set()
        refused |= {origin for path in refused if (origin := change_set.origin_of(path))}  # or half a move would delete
        rest = changes_without(change_set.changes, refused) if refused else change_set.changes
        if len(rest) == len(change_set.changes):
            return verdict
        change_set = _reduced(change_set, rest)


def _with_checks_and_quotas(
    repository: Repository, proposal: Proposal, base: TreeState, verdict: Verdict, sandbox: CheckSandbox | None
) -> Verdict:
    @cache
    def base_patches() -> list[Patch]:
        return [proposal.parent.patch_from_working_tree(repository.survey.is_hidden)] if proposal.parent else []

    def run_command(check: Check, changes: Sequence[Change]) -> str | None:
        assert sandbox
        return sandbox.failure_of(check, [*base_patches(), Patch(changes, proposal.files)])

    runs_commands = sandbox and not any_with("refuse", verdict.findings)
    with Tree(proposal.files) as files, Tree((proposal.bases or proposal).files) as bases:
        before = ChangedTree(base, bases, proposal.bases.changes) if proposal.bases else base
        after = ChangedTree(base, files, verdict.changes)
        results = run_checks(repository.policy, before, after, verdict.changes, run_command if runs_commands else None)
        creations, charged = find_creations(repository.policy, base, after, verdict.changes), repository.earlier.created
        return replace(
            verdict,
            findings=(*verdict.findings, *results.findings),
            checked=(*verdict.checked, *results.checked),
            not_checked=tuple(results.not_checked),
            creations={key: tuple(c for c in new if c.path not in charged) for key, new in creations.items()},
        )


def _read_changes(repository: Repository, base: TreeState, patch: Patch) -> tuple[tuple[Change, ...], list[Finding]]:
    """Return the changes with their digests, and the findings on their content. Each file is read once."""
    read: list[Change] = []
    replaced = {change.path: change.before for change in patch.changes if change.before}

    def new(files: Tree) -> Iterator[Segment]:
        for change in repository.caller.counted("reading", patch.changes):
            path, after = change.path, change.after
            if not change.before:
                yield whole_segment(path, os.fsencode(path), "the name")
            if after and after.kind == "symlink":
                yield whole_segment(path, os.fsencode(after.content), "the link's target")
            if not after or after.kind != "file":
                read.append(change)
                continue
            digest = sha256()
            if after.size < CHUNK:
                digest.update(data := files.read_small(path, after.size))
                yield whole_segment(path, data)
            else:
                yield from segments(path, _tee(digest.update, files.chunks(path)))
            entry = Entry("file", after.mode, after.size, digest.hexdigest(), after.inode, after.ctime_ns)
            read.append(Change(path, change.before, entry, change.stale))

    def old(only: str | None) -> Iterator[Segment]:
        for path in replaced if only is None else replaced.keys() & {only}:
            if not repository.survey.is_hidden(path):
                yield whole_segment(path, os.fsencode(f"{path}\n{replaced[path].content}"))
                with log.best_effort(f"read the old version of {path}"):
                    if replaced[path].kind == "file":
                        yield from segments(path, Tree.chunks(*base.content_of(path)))

    with Tree(patch.files) as files:
        findings = scan_content(repository.known_secrets, new(files), old, repository.is_tracked)
    return tuple(read), findings


def _tee(take: Callable[[bytes], None], chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        take(chunk)
        yield chunk


def _judge_deletes(
    repository: Repository, base: TreeState, changes: Sequence[Change], *, is_commit: bool
) -> Iterator[Finding]:
    """Hold changes that delete too many files. A file whose content arrives under another path was only moved."""
    limit, earlier = repository.policy.write.max_deletes, repository.earlier
    if earlier.changes and not is_commit and any(change.op == "delete" for change in changes):
        changes = net_changes(earlier.changes.values(), changes)
    deleted = {c.path: c.before for c in changes if c.before and c.after is None and c.kind != "dir"}
    if not limit or len(deleted) <= limit.value:
        return
    sizes = {change.after.size for change in changes if change.after}
    gone = {path: before.content for path, before in deleted.items()}
    for path, before in deleted.items():
        if not before.content and before.size in sizes:
            with log.best_effort(f"read {path}"):
                gone[path] = _digest_before(earlier.originals.get(path), base, path)
    arrived = Counter(change.after.content for change in changes if change.after and change.after.content)
    if (count := (Counter(gone.values()) - arrived).total()) > limit.value:
        yield Finding(limit.key, "hold", f"deletes {count:,} files, more than {limit.text}", None, limit.source)


def _digest_before(folder: str | None, base: TreeState, path: str) -> str:
    if not folder:
        return Tree.digest(*base.content_of(path))
    with Tree(folder) as originals:
        return originals.digest(path)


def _reduced(change_set: ChangeSet, changes: tuple[Change, ...]) -> ChangeSet:
    """Keep only these changes and the findings on them. A part is not blamed for what else the run did."""
    paths = {change.path for change in changes}
    findings = tuple(finding for finding in change_set.findings if finding.path in paths)
    return replace(change_set, changes=changes, touches=(), findings=findings, gaps=())


def _chosen_path(repository: Repository, run: Run, changes: Sequence[Change], path: str) -> str:
    """Resolve a path of --only: from the current folder, or else from the top, which is how the summary prints it."""
    repo = repository.path
    for base in (os.path.realpath(repository.caller.cwd), repo):
        whole = os.path.normpath(os.path.join(base, path))
        top = whole[len(repo) + 1 :]
        if is_within(whole, repo) and any(is_within(change.path, top) for change in changes):
            return top
    raise UsageError(f"run {run.id} has nothing waiting at {path}", f"see `sandboxrun show {run.id}`")


def _check_digests(run: Run, saved: Sequence[Change], fresh: Sequence[Change]) -> None:
    """Fail if a file was altered after the run, since what lands must be what a person reviewed."""
    digests = {change.path: change.after.content for change in saved if change.after}
    for change in fresh:
        if change.after and digests[change.path] not in ("", change.after.content):
            raise HostError(f"{change.path} was altered in {run.files} after the run", "run the command again")
