"""Running all of a policy's checks, or all of its requirements."""

import hashlib
import json
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec import Struct

from sandboxrun.checks.files import BeforeAndAfter, content, follow, judged_path
from sandboxrun.checks.reading import Unreadable, documents_of
from sandboxrun.checks.scripts import scripts_of
from sandboxrun.checks.values import find_field
from sandboxrun.errors import HostError
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.remarks import check_label
from sandboxrun.linux import process
from sandboxrun.linux.libc import memory_file, write_all
from sandboxrun.policy.items import Check, Requirement
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.load import Source, literal_layer
from sandboxrun.policy.schema import Policy
from sandboxrun.workspace.states import TreeState, WorkingTree

CPU_SECONDS = 3  # for each file
_FIELD_LENGTH = 80
# Runs a check's command on the repository with these changes, and says why it failed if it did.
type RunCommand = Callable[[Check, Sequence[Change]], str | None]


class CheckResults(Struct):
    findings: list[Finding] = []
    checked: list[str] = []
    not_checked: list[str] = []


class Requirements(Struct, frozen=True):
    findings: tuple[Finding, ...] = ()
    frozen: dict[str, str] = {}  # the SHA-256 of each path's content, or of a link's text

    @property
    def layer(self) -> Source:
        """A policy layer that forbids any change to the frozen paths."""
        return literal_layer("requires", "write.deny", self.frozen)


def run_checks(
    policy: Policy, before: TreeState, after: TreeState, changes: Sequence[Change], run_command: RunCommand | None
) -> CheckResults:
    """Check exactly these changes. Without `run_command`, the checks' commands are listed as not checked."""
    results, trees = CheckResults(), BeforeAndAfter(before, after, changes)
    for rule in policy.checks:
        check, label = rule.value, check_label(rule.value.title)
        altered = {step for path in trees.matching(scripts_of(check)) for step in trees.changes_to(path)}
        altered -= {change.path for change in changes if change.op == "add" and change.kind == "dir"}
        message = f"{check.title}: the check itself depends on this, so it used the version from before the run"
        results.findings += [Finding("checks", "hold", message, path, rule.source) for path in sorted(altered)]
        if check.if_exists and not trees.matching([check.if_exists]):
            results.not_checked.append(f"{label}: there is no {check.if_exists}")
            continue
        paths = trees.affected(check)
        if check.patterns and not paths:
            results.not_checked.append(f"{label}: none of its files changed")
            continue
        if check.reads_files or check.beside:
            results.findings += _file_findings(trees, rule, paths)
            results.checked.append(f"{label}, on {len(paths)} file{'s' * (len(paths) != 1)}")
        if check.run and not run_command:
            results.not_checked.append(f"{label}: its command runs only once the changes can land")
        elif check.run and run_command:
            if fault := run_command(check, _excluding(changes, altered)):
                results.findings.append(_finding(rule, fault))
            results.checked.append(f"{label}, by running {' '.join(check.run)}")
    return results


def check_requirements(policy: Policy, repo: str, run_command: Callable[[Check], str | None]) -> Requirements:
    findings: list[Finding] = []
    frozen: dict[str, str] = {}
    with Tree(repo) as tree:
        present = WorkingTree(tree)
        trees = BeforeAndAfter(present, present, ())
        for rule in policy.requires:
            check = rule.value
            if check.if_exists and not trees.matching([check.if_exists]):
                continue
            missing = [pattern for pattern in check.patterns if not trees.matching([pattern])]
            findings += [_finding(rule, "it must exist before the run", pattern) for pattern in missing]
            paths = trees.matching(check.patterns)
            for path in {*paths, *(judged_path(check, path) for path in paths), *trees.matching(scripts_of(check))}:
                frozen.update(_digests(tree, present, path))
            findings += _file_findings(trees, rule, paths)
            if check.run and not findings and (fault := run_command(check)):
                findings.append(_finding(rule, fault))
    return Requirements(tuple(findings), dict(sorted(frozen.items())))


def field_of(state: TreeState, path: str, key: str) -> str | None:
    """Return the least deeply nested scalar with this dotted key in a YAML, JSON or TOML file, if it can be read."""
    try:
        value = find_field(documents_of(path, content(state, path) or b""), key)
    except Unreadable, RecursionError:
        return None
    return value and value[:_FIELD_LENGTH]


def _finding(rule: Rule[Check] | Rule[Requirement], fault: str, path: str | None = None) -> Finding:
    return Finding(rule.key, rule.value.action, f"{rule.value.title}: {fault}", path, rule.source)


def _file_findings(trees: BeforeAndAfter, rule: Rule[Check] | Rule[Requirement], paths: Sequence[str]) -> list[Finding]:
    faults = _faults_in_child(paths, partial(trees.faults, rule.value))
    return [_finding(rule, fault, judged_path(rule.value, path)) for path, fault in faults]


def _excluding(changes: Sequence[Change], paths: set[str]) -> list[Change]:
    """Leave out these paths, and everything in a folder that took the place of one of them."""
    folders = {change.path for change in changes if change.path in paths and change.after and change.kind == "dir"}
    return [change for change in changes if change.path not in paths and folders.isdisjoint(ancestors(change.path))]


def _digests(tree: Tree, present: WorkingTree, path: str) -> Iterator[tuple[str, str]]:
    """Yield the SHA-256 of the file, and of each link on the way to it."""
    for step in follow(present, path).visited:
        entry = present.lookup(step)
        if entry and entry.kind == "file":
            yield step, tree.digest(step)
        elif entry and entry.kind == "symlink":
            yield step, hashlib.sha256(os.fsencode(entry.content)).hexdigest()


def _faults_in_child(paths: Sequence[str], check: Callable[[str], Iterable[str]]) -> list[tuple[str, str]]:
    """Return each path with each of its faults. A file that takes too long is a fault, and ends the checking."""
    if not paths:
        return []
    with memory_file() as answers:
        helper = process.Child(partial(_answer, paths, check, answers.fileno()))
        try:
            for _ in paths:  # the deadline starts anew with each file
                if helper.receive() is None:
                    break
        except process.ChildFailed as failure:
            raise HostError(f"the process that checks files failed: {failure.reason}", "try again") from None
        code = helper.reap()
        answers.seek(0)
        found = [json.loads(line) for line in answers.read().split(b"\n")[:-1]]
    if code == -signal.SIGPROF:
        found.append([f"checking it took more than {CPU_SECONDS}s"])
    elif len(found) < len(paths):
        raise HostError(f"the process that checks files died with the code {code}", "check free memory, and try again")
    return [(path, fault) for path, faults in zip(paths, found, strict=False) for fault in faults]


def _answer(paths: Sequence[str], check: Callable[[str], Iterable[str]], answers: int, send: process.Send) -> None:
    """Check the files in the forked child, with a CPU limit for each, and write one line of JSON for each."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF})
    for path in paths:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            faults = list(dict.fromkeys(check(path)))
        except Unreadable as error:
            faults = [str(error)]
        except Exception as error:  # a hostile file can break a parser in any way, and its text may hold a secret
            faults = [f"it could not be judged: {type(error).__name__}"]
        write_all(answers, json.dumps(faults).encode() + b"\n")
        send([])
