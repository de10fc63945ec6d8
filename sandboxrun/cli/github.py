"""A report for GitHub Actions: annotations and a job summary."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice

from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen, escape, inert
from sandboxrun.store.report import Report

_LEVELS = {"refuse": "error", "hold": "warning", "warn": "notice"}
_MAX_ANNOTATIONS = 50
_MAX_LINES, _MAX_WIDTH = 500, 500  # GitHub drops a summary of more than 1 MiB
_IN_MESSAGE = str.maketrans({"%": "%25"})  # `escape` has dealt with line breaks
_IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def annotate(screen: Screen, report: Report, environ: Mapping[str, str]) -> None:
    screen.write("".join(line + "\n" for line in islice(_annotations(report, environ), _MAX_ANNOTATIONS)))


def _annotations(report: Report, environ: Mapping[str, str]) -> Iterator[str]:
    if report.error:
        yield _command("error", f"{report.error.message} ({report.error.hint})", title="sandboxrun")
    for finding in sorted(report.findings, key=lambda finding: list(_LEVELS).index(finding.action)):
        place = {"file": _from_workspace(report, finding.path, environ)} if finding.path else {}
        message = f"{finding.message} ({finding.source})" if finding.source else finding.message
        yield _command(_LEVELS[finding.action], message, **place, title=f"sandboxrun {finding.rule}")


def _from_workspace(report: Report, path: str, environ: Mapping[str, str]) -> str:
    top = os.path.realpath(environ.get("GITHUB_WORKSPACE") or report.repo or "/") + "/"
    whole = f"{report.repo}/{path}"
    return whole.removeprefix(top) if whole.startswith(top) else path


def _command(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{name}={inert(escape(value)).translate(_IN_PROPERTY)}" for name, value in properties.items())
    return f"::{level} {listed}::{inert(escape(message)).translate(_IN_MESSAGE)}"


def write_job_summary(screen: Screen, report: Report, environ: Mapping[str, str]) -> None:
    """As an indented code block, which no text within a line can end. A failure changes no outcome."""
    if not (path := environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666), "ab") as file:
            lines = list(summary(Screen(file.fileno(), {}), report, whole=True))
            shown = [f"    {line[:_MAX_WIDTH]}" for line in lines[:_MAX_LINES]]
            rest = [f"    … and {len(lines) - _MAX_LINES:,} more lines"] if len(lines) > _MAX_LINES else []
            file.write("\n".join(["", f"### sandboxrun: {report.outcome}", "", *shown, *rest, "", ""]).encode())
    except OSError as error:
        screen.say(f"  note: the job summary was not written: {error.strerror}")
