"""The policy's `checks` on what would land, and its `requires` on what is there before a run."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.judge.checks.files import Comparison, content, judged_path
from sandboxrun.judge.checks.finding import State, resolve
from sandboxrun.judge.checks.reading import Unreadable, documents_of
from sandboxrun.judge.checks.scripts import graders
from sandboxrun.judge.checks.values import field
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.admission.admit import compile_rules
from sandboxrun.pipeline.appraisal.bounded import faults_of
from sandboxrun.pipeline.appraisal.states import Landed, Present
from sandboxrun.pipeline.place import Place, open_place
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.checks import Check
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.load import Source, literal_layer
from sandboxrun.policy.patterns import ancestors

_FIELD_LENGTH = 80


class Checked(Struct, frozen=True):
    findings: tuple[Finding, ...] = ()
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()


class Required(Struct, frozen=True):
    findings: tuple[Finding, ...] = ()
    frozen: dict[str, str] = {}  # each path's SHA-256; for a link, that of its text

    @property
    def layer(self) -> Source:
        return literal_layer("requires", "write.deny", self.frozen)


class _Listed(Struct, frozen=True):
    rule: str
    check: Check
    source: str

    def finding(self, fault: str, path: str | None = None) -> Finding:
        return Finding(self.rule, self.check.action, f"{self.check.title}: {fault}", path, self.source)


def run_checks(scene: Scene, changes: Sequence[Change], *, thorough: bool = True) -> Checked:
    """`changes` is exactly what would land. Unless `thorough`, no command is run."""
    if not changes:
        return Checked()
    findings: list[Finding] = []
    checked, not_checked = [], []
    files = scene.run.files if any(change.after for change in changes) else scene.run.folder  # it may be gone
    with Tree(scene.survey.repo) as repo, Tree(files) as written:
        present = Present(repo)
        comparison = Comparison(present, Landed(present, written, changes), changes)
        for listed in _listed(scene.rules.policy, "checks"):
            check, label = listed.check, f"check '{listed.check.title}'"
            altered = _altered_graders(comparison, check, changes)
            message = f"{check.title}: the check itself depends on this, so it used the version from before the run"
            findings += [Finding("checks", "hold", message, path, listed.source) for path in sorted(altered)]
            if check.if_exists and not comparison.matching([check.if_exists]):
                not_checked.append(f"{label}: there is no {check.if_exists}")
                continue
            paths = comparison.affected(check)
            if check.patterns and not paths:
                not_checked.append(f"{label}: none of its files changed")
                continue
            if check.reads_files or check.beside:
                findings += _file_findings(comparison, listed, paths)
                checked.append(f"{label}, on {len(paths)} file{'s' * (len(paths) != 1)}")
            if check.run and not thorough:
                not_checked.append(f"{label}: its command runs only once the changes can land")
            elif check.run:
                findings += _command_findings(scene, listed, files, _without(changes, altered))
                checked.append(f"{label}, by running {' '.join(check.run)}")
    return Checked(tuple(findings), tuple(checked), tuple(not_checked))


def check_requirements(policy: Policy, repo: str, caller: Caller) -> Required:
    """`caller` gives a requirement's command its PATH and state folder."""
    findings: list[Finding] = []
    frozen: dict[str, str] = {}
    with Tree(repo) as tree:
        present = Present(tree)
        comparison = Comparison(present, present, ())
        for listed in _listed(policy, "requires"):
            check = listed.check
            if check.if_exists and not comparison.matching([check.if_exists]):
                continue
            missing = [pattern for pattern in check.patterns if not comparison.matching([pattern])]
            findings += [listed.finding("it must exist before the run", pattern) for pattern in missing]
            paths = comparison.matching(check.patterns)
            for path in {*paths, *(judged_path(check, path) for path in paths), *comparison.matching(graders(check))}:
                frozen |= _digests(tree, present, path)
            findings += _file_findings(comparison, listed, paths)
            if check.run and not findings:
                from sandboxrun.pipeline.appraisal.trial import try_command

                place, rules = open_place(caller), compile_rules(policy, repo, ())
                if fault := try_command(check, caller, place, rules, place.state, repo, ()):
                    findings.append(listed.finding(fault))
    return Required(tuple(findings), dict(sorted(frozen.items())))


def field_of(state: State, path: str, key: str) -> str | None:
    """A scalar of a YAML, JSON or TOML file by its dotted key: at the top, or else the shallowest nested."""
    try:
        value = field(documents_of(path, content(state, path) or b""), key)
    except (Unreadable, RecursionError):
        return None
    return value and value[:_FIELD_LENGTH]


def _listed(policy: Policy, rule: str) -> Iterator[_Listed]:
    for layer in policy.layers:
        for number, check in enumerate(layer.get(rule)):
            yield _Listed(rule, check, layer.source(f"{rule}[{number}]"))


def _file_findings(comparison: Comparison, listed: _Listed, paths: Sequence[str]) -> list[Finding]:
    faults = faults_of(paths, partial(comparison.faults, listed.check))
    return [listed.finding(fault, judged_path(listed.check, path)) for path, fault in faults]


def _command_findings(scene: Scene, listed: _Listed, files: str, changes: Sequence[Change]) -> list[Finding]:
    from sandboxrun.pipeline.appraisal.trial import try_command

    place = Place(scene.survey.repo, scene.run.state)
    fault = try_command(listed.check, scene.caller, place, scene.rules, scene.run.scratch, files, changes)
    return [listed.finding(fault)] if fault else []


def _altered_graders(comparison: Comparison, check: Check, changes: Sequence[Change]) -> set[str]:
    altered = {step for path in comparison.matching(graders(check)) for step in comparison.changes_to(path)}
    return altered - {change.path for change in changes if change.op == "add" and change.kind == "dir"}


def _without(changes: Sequence[Change], paths: set[str]) -> list[Change]:
    """Nor what lies in a folder that took the place of one of them."""
    folders = {change.path for change in changes if change.path in paths and change.after and change.kind == "dir"}
    return [change for change in changes if change.path not in paths and folders.isdisjoint(ancestors(change.path))]


def _digests(tree: Tree, present: Present, path: str) -> dict[str, str]:
    """Of the file, and of each link on the way to it."""
    entries = {step: entry for step in resolve(present, path).visited if (entry := present.lookup(step))}
    return {
        step: tree.digest(step) if entry.kind == "file" else hashlib.sha256(os.fsencode(entry.content)).hexdigest()
        for step, entry in entries.items()
        if entry.kind in ("file", "symlink")
    }
