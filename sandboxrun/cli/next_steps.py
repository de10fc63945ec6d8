"""The commands to suggest after a report. Each must be one that can work."""

from sandboxrun.policy.patterns import ancestors
from sandboxrun.store.report import Report


def next_steps(report: Report, asked: str = "") -> list[str]:
    """`asked` is the `apply` or `undo` that gave this report, if one did."""
    run = report.run
    is_waiting = report.outcome != "refused" and any(not commit.branch for commit in report.commits)
    commits = [f"apply {run} --commits"] * is_waiting
    if not report.changes:
        return commits
    if asked.startswith("undo") and report.outcome != "undone":
        return [f"diff {run}"]
    return [f"diff {run}", _way_on(report, asked or f"apply {run}"), *commits]


def _way_on(report: Report, again: str) -> str:
    refusals = [finding for finding in report.findings if finding.action == "refuse"]
    if report.outcome == "promoted":
        return f"undo {report.run}"
    if report.outcome == "undone":
        return f"apply {report.run}"
    if report.outcome == "conflict":
        return f"{again} --overwrite"
    if report.outcome == "denied" or all(finding.rule == "quotas" for finding in refusals):
        return again  # now, or once what stood in the way has passed
    return f"apply {report.run} --only-allowed" if _has_permitted_part(report) else f"drop {report.run}"


def _has_permitted_part(report: Report) -> bool:
    changed = {change.path for change in report.changes}
    refusals = [finding for finding in report.findings if finding.action == "refuse"]
    if any(finding.rule == "checks" and finding.path not in changed for finding in refusals):
        return False  # leaving out a path would not satisfy it
    refused = {finding.path for finding in refusals if finding.path}
    return bool(changed - refused - {folder for path in refused for folder in ancestors(path)})
