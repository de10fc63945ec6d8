"""A report in a few lines, for a person."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from sandboxrun.cli.text import Screen, count, escape, quote
from sandboxrun.fs.paths import ancestors
from sandboxrun.git.refs import RefUpdate, short_name
from sandboxrun.judge.changes import NewCommit, Op
from sandboxrun.judge.findings import Finding, refused_paths
from sandboxrun.judge.remarks import WITHDRAWN, is_routine
from sandboxrun.merging.result import OVERLAP
from sandboxrun.network.plan import Usage
from sandboxrun.policy.load import REPOSITORY_FILE, shipped_folder
from sandboxrun.store.runs import ChangedPath, Report

_MARKS = {"refuse": ("✗", "red"), "hold": ("?", "yellow"), "warn": ("!", "yellow")}
_COLOURS = {"promoted": "green", "undone": "green", "unchanged": "green", "held": "yellow"}
_REVERSED: dict[Op, Op] = {"add": "delete", "modify": "modify", "delete": "add"}
_MAX_LISTED = 12
_UNTOUCHED = "nothing changed in the repository"


def problem_lines(screen: Screen, message: str, hint: str) -> list[str]:
    advice = [f"  hint: {escape(hint)}"] if hint else []
    return [f"sandboxrun: {screen.paint('error', 'red')}: {escape(message)}", *advice]


def finding_line(screen: Screen, finding: Finding, op: str = "") -> str:
    column = f"{op:<7}" if op else ""
    subject = "" if finding.path is None else f"{column}{escape(finding.path)}  "
    origin = ", ".join(part for part in (finding.rule, finding.source) if part and part not in finding.message)
    return f"{screen.paint(*_MARKS[finding.action])} {subject}{escape(finding.message + (origin and f' ({origin})'))}"


def summary(
    screen: Screen,
    report: Report,
    *,
    whole: bool = False,
    is_undo: bool = False,
    retry: str = "",
    steps: Sequence[str] = (),
    shown: Iterable[Finding] = (),
) -> Iterator[str]:
    """Yield the lines. `retry` is the `apply` command that gave the report, if any. `steps` replace the advice.

    The findings in `shown` are on the screen already, so they are only named.
    """
    if is_undo:
        report = replace(report, changes=tuple(replace(c, op=_REVERSED[c.op]) for c in report.changes))
    if report.error:
        yield from problem_lines(screen, report.error.message, report.error.hint)
        if not report.run:
            return
    else:
        yield _headline(screen, report)
    limit = None if whole else _MAX_LISTED
    yield from _finding_lines(screen, report, shown, limit)
    yield from _path_lines(screen, report, limit)
    commits = [_commit_line(commit) for commit in report.commits[:limit]]
    yield from _shortened(commits, len(report.commits), report)
    yield from _shortened([_ref_line(each) for each in report.refs[:limit]], len(report.refs), report)
    if report.usage != Usage():
        yield f"  tokens: {report.usage.input_tokens:,} in, {report.usage.output_tokens:,} out"
    yield from (f"  note: {escape(note)}" for note in report.notes)
    gaps = (gap for gap in report.not_checked if whole or not is_routine(gap))
    yield from (f"  not checked: {escape(gap)}" for gap in gaps)
    if report.outcome == "refused" and (file := _correctable_file(report)):
        command = f"sandboxrun apply {report.run} --policy {quote(str(report.policy))}"
        yield escape(f"  if {file} is wrong, correct it, then: {command}")
    if steps := steps or _next_steps(report, is_undo, retry):
        yield "  next: " + " · ".join(f"sandboxrun {escape(step)}" for step in steps)


def only_options(paths: Iterable[str]) -> list[str]:
    """Return the words that pass these paths to `apply`. No path may look like an option."""
    return [word for path in paths for word in ("--only", f"./{path}" if path.startswith("-") else path)]


def _finding_lines(screen: Screen, report: Report, shown: Iterable[Finding], limit: int | None) -> Iterator[str]:
    ops = {change.path: change.op for change in report.changes} if report.findings else {}
    findings = sorted(report.findings, key=lambda finding: list(_MARKS).index(finding.action))
    known = set(map(_identity, shown))
    if above := [finding for finding in findings if finding.action != "warn" and _identity(finding) in known]:
        subjects = list(dict.fromkeys(finding.path or finding.rule for finding in above))
        yield f"  {screen.paint(*_MARKS[above[0].action])} as shown above: {_in_a_row(subjects, limit)}"
    findings = [finding for finding in findings if _identity(finding) not in known]
    lines = [finding_line(screen, f, ops.get(f.path or "", "")) for f in findings[: limit and 4 * limit]]
    yield from _shortened(lines, len(findings), report)


def _path_lines(screen: Screen, report: Report, limit: int | None) -> Iterator[str]:
    """Say what became of the paths that no finding stops. Without a limit, each is named."""
    blamed = {finding.path for finding in report.findings if finding.action != "warn"}
    passed = [change for change in report.changes if change.path not in blamed]
    groups = _grouped(passed) if limit else [f"{change.op:<7}{escape(change.path)}" for change in passed]
    yield from _shortened([f"{screen.paint('✓', 'green')} {line}" for line in groups[:limit]], len(groups), report)
    merged = [path for path in report.merged if path not in report.marked]
    for title, paths in (("merged with your changes", merged), ("with conflict markers", report.marked)):
        if paths:
            yield f"  {title}: {_in_a_row(paths, None if paths is report.marked else limit)}"
    if report.landings:
        files = [change.path for change in report.landed if change.kind != "dir"]
        yield f"  landed earlier, in {count(report.landings, 'step')}: {_in_a_row(files, limit) or 'no file'}"
    if left := _by_name([*report.left_behind]) if limit else report.discarded:
        yield f"  left behind: {_in_a_row(left, limit)}"


def _identity(finding: Finding) -> tuple[str, str, str]:
    """Return what makes two findings the same. A path's message is left out, since it changes at the run's end."""
    return finding.rule, finding.action, finding.path or finding.message


def _in_a_row(paths: Sequence[str], limit: int | None) -> str:
    return ", ".join(map(escape, paths[:limit])) + (", …" if limit and len(paths) > limit else "")


def _correctable_file(report: Report) -> str | None:
    """Return the user's policy file whose rules made every refusal, if judging the changes again could lift them."""
    refusals = [finding for finding in report.findings if finding.action == "refuse"]
    files = {(finding.source or "").partition(":")[0] for finding in refusals}
    if not (report.policy and report.changes and all(files)) or any(f.rule.startswith("commands") for f in refusals):
        return None
    is_shipped = os.path.dirname(report.policy) == shipped_folder() and files != {REPOSITORY_FILE}
    return None if is_shipped else " and ".join(sorted(files))


def _ref_line(update: RefUpdate) -> str:
    old, new = (value and (short_name(value) if "/" in value else value[:7]) for value in (update.old, update.new))
    kind = {"refs/heads": "branch ", "refs/tags/": "tag "}.get(update.ref[:10], "")
    fate = f"moved from {old} to {new}" if old and new else f"made at {new}" if new else "removed"
    return escape(f"{kind}{short_name(update.ref)}{update.checkout and f' in {update.checkout}'} {fate}")


def _by_name(paths: Sequence[str]) -> list[str]:
    """List the paths, but name only once, at the end, a file that occurs in many folders."""
    names = Counter(map(os.path.basename, paths))
    common = {name: number for name, number in names.items() if number > 2}
    rest = [path for path in paths if os.path.basename(path) not in common]
    return rest + [f"{name} in {number:,} folders" for name, number in common.items()]


def _commit_line(commit: NewCommit) -> str:
    fate = f"landed on {commit.branch}" if commit.branch else f"made on {commit.made_on}, kept with the run"
    return escape(f"commit {commit.id[:7]}{commit.checkout and f' in {commit.checkout}'}  {commit.subject} ({fate})")


def _headline(screen: Screen, report: Report) -> str:
    files = sum(change.kind != "dir" for change in report.changes)
    detail = {
        "promoted": f"{count(files, 'file') if files else count(len(report.changes), 'folder')} changed",
        "undone": f"{count(files, 'file')} taken back",
        "unchanged": "there was nothing to land",
        "failed": f"the command exited with {report.exit_code}, {_UNTOUCHED}",
        "running": f"{count(files, 'file')} waiting to land",
        "held": f"waiting for you, {_UNTOUCHED}",
        "denied": _UNTOUCHED if report.run else "the command never started",
    }.get(report.outcome, _UNTOUCHED)
    if report.outcome == "promoted" and report.landings:
        paths = {change.path for change in (*report.landed, *report.changes) if change.kind != "dir"}
        detail = f"{count(len(paths), 'file')} changed"
    elif report.outcome == "promoted" and not report.changes:
        commits = sum(bool(commit.branch) for commit in report.commits)
        detail = f"{count(commits, 'commit') if commits else count(len(report.refs), 'reference')} landed"
    if report.outcome == "failed" and not report.command.exit_code:
        detail = f"interrupted, {_UNTOUCHED}"
    if report.landings:
        detail = detail.replace(_UNTOUCHED, "nothing more landed")
    origin = [escape(os.path.basename(report.policy or "")), f"run {report.run}" if report.run else ""]
    outcome = screen.paint(report.outcome, _COLOURS.get(report.outcome, "red"))
    line = f"sandboxrun: {outcome}, {detail}"
    return f"{line} ({', '.join(filter(None, origin))})" if any(origin) else line


def _shortened(lines: list[str], total: int, report: Report) -> Iterator[str]:
    yield from (f"  {line}" for line in lines)
    if total > len(lines):
        yield f"  … and {total - len(lines):,} more: sandboxrun show {report.run}"


def _grouped(changes: Sequence[ChangedPath]) -> list[str]:
    """Describe each change in a line. A folder that is added or deleted as a whole takes only one."""
    folders: dict[str, int] = {}
    tops: list[ChangedPath] = []
    for change in changes:
        if tops and tops[-1].path in folders and tops[-1].path in ancestors(change.path):
            folders[tops[-1].path] += change.kind != "dir"
        else:
            tops.append(change)
            if change.kind == "dir" and change.op != "modify":
                folders[change.path] = 0
    return [
        f"{top.op:<7}{escape(top.path)}" + (f"/  {count(folders[top.path], 'file')}" if top.path in folders else "")
        for top in tops
    ]


def _next_steps(report: Report, is_undo: bool, retry: str) -> list[str]:
    """List the commands to suggest. Each must be one that can work."""
    run = report.run
    # Under `follow`, a plain `apply` lands the commits with the files.
    is_free = report.outcome in ("promoted", "unchanged") or (
        report.outcome in ("held", "failed", "stopped", "undone") and report.git != "follow"
    )
    is_waiting = is_free and "--only" not in retry and any(not commit.branch for commit in report.commits)
    further = [f"apply {run} --commits"] if is_waiting else []
    if (allowed := [path for path in report.left_behind if report.left_behind[path]]) and report.exit_code == 0:
        further.append(" ".join([f"apply {run}", *map(quote, only_options(allowed[:3]))]))
    if not report.changes:
        if report.landings:
            return [f"diff {run}", f"undo {run}", *further]
        is_open = report.outcome in ("held", "failed", "conflict") and bool(report.commits or report.outcome == "held")
        is_open = is_open or bool(report.refs)
        return [_next_action(report, retry or f"apply {run}"), *further] if is_open else further
    if report.outcome == "conflict" and any(finding.message.endswith(OVERLAP) for finding in report.findings):
        further.insert(0, f"{retry or f'apply {run}'} --markers")
    if is_undo and (report.outcome != "undone" or WITHDRAWN in report.notes):
        return [f"diff {run}"]
    return [f"diff {run}", _next_action(report, retry or f"apply {run}"), *further]


def _next_action(report: Report, again: str) -> str:
    refusals = [finding for finding in report.findings if finding.action == "refuse"]
    if report.outcome == "promoted":
        return f"undo {report.run}"
    if report.outcome == "undone":
        return f"apply {report.run}"
    if report.outcome == "conflict":
        return f"{again} --overwrite"
    if report.outcome == "running" and refusals:
        return f"{again} --only-allowed"
    if report.outcome == "denied" or all(finding.rule == "quotas" for finding in refusals):
        return again  # this works now, or once the denial or the quota no longer applies
    return f"apply {report.run} --only-allowed" if _has_permitted_part(report) else f"drop {report.run}"


def _has_permitted_part(report: Report) -> bool:
    changed = {change.path for change in report.changes}
    refusals = [finding for finding in report.findings if finding.action == "refuse"]
    if any(finding.rule == "checks" and finding.path not in changed for finding in refusals):
        return False  # leaving out a path would not satisfy it
    refused = refused_paths(refusals)
    return bool(changed - refused - {folder for path in refused for folder in ancestors(path)})
