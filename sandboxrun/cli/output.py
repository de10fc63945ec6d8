"""Saying how a run, an apply or an undo ended: on stderr, on GitHub, and in the file of `--report`."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandboxrun.cli.summary import problem_lines, summary
from sandboxrun.cli.text import Screen, escape, escape_for_github
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs import stored
from sandboxrun.linux.libc import write_all
from sandboxrun.store.runs import Report

_LEVELS = {"refuse": "error", "hold": "warning", "warn": "notice"}
_MAX_ANNOTATIONS = 10  # GitHub shows this many of each level for a step, and drops the rest without a word
_MAX_LINES, _MAX_WIDTH = 500, 500  # GitHub drops a summary of more than 1 MiB
_IN_MESSAGE = str.maketrans({"%": "%25"})  # `escape` has dealt with line breaks
_IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


class ReportFile:
    """The file of `--report`. Its folder is opened before the run, so that nothing the run lands can redirect it."""

    def __init__(self, path: str) -> None:
        self._stream = self._folder = -1
        try:
            if os.path.exists(path) and (path.startswith("/dev/") or not stat.S_ISREG(os.stat(path).st_mode)):
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND)
                return
            folder, self._name = os.path.split(os.path.abspath(path))
            os.makedirs(folder, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "its folder is not writable")
        except OSError as error:
            problem = f"cannot write the report to {path}: {error.strerror}"
            raise UsageError(problem, "give --report another path") from None

    def write(self, report: Report) -> None:
        fd = self._stream
        if fd < 0:
            with suppress(FileNotFoundError):
                os.unlink(self._name, dir_fd=self._folder)
            fd = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._folder)
        write_all(fd, stored.to_json(report).encode() + b"\n")
        if fd != self._stream:
            os.close(fd)


def announce(screen: Screen, report: Report, lines: Iterable[str], *, has_annotations: bool = True) -> None:
    """Print the summary's lines. On GitHub, also write the job summary and the annotations."""
    screen.say(*lines)
    if screen.is_github:
        _write_job_summary(screen, report)
        if has_annotations:
            annotate(screen, report)


def print_error(error: SandboxrunError) -> int:
    """Print an error on stderr, and return its exit code."""
    screen = Screen(2)
    screen.say(*problem_lines(screen, error.message, error.hint))
    return error.exit_code


def annotate(screen: Screen, report: Report) -> None:
    screen.write("".join(line + "\n" for line in _annotations(report)))


def _annotations(report: Report) -> Iterator[str]:
    if report.error:
        yield _workflow_command("error", f"{report.error.message} ({report.error.hint})", title="sandboxrun")
    for action, level in _LEVELS.items():
        findings = [finding for finding in report.findings if finding.action == action]
        # GitHub adds an error of its own to a step that fails.
        room = _MAX_ANNOTATIONS - (1 + bool(report.error) if level == "error" else 0)
        shown = findings if len(findings) <= room else findings[: room - 1]
        for finding in shown:
            place = {"file": _from_workspace(report, finding.path)} if finding.path else {}
            message = f"{finding.message} ({finding.source})" if finding.source else finding.message
            yield _workflow_command(level, message, **place, title=f"sandboxrun {finding.rule}")
        if rest := len(findings) - len(shown):
            yield _workflow_command(level, f"{rest:,} more findings: see the job summary", title="sandboxrun")


def _from_workspace(report: Report, path: str) -> str:
    top = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or report.repo or "/") + "/"
    whole = f"{report.repo}/{path}"
    return whole.removeprefix(top) if whole.startswith(top) else path


def _workflow_command(level: str, message: str, **properties: str) -> str:
    listed = ",".join(f"{name}={escape(value).translate(_IN_PROPERTY)}" for name, value in properties.items())
    return escape_for_github(f"::{level} {listed}::{escape(message).translate(_IN_MESSAGE)}")


def _write_job_summary(screen: Screen, report: Report) -> None:
    """Write the summary as an indented code block, which no text in a line can end. A failure changes no outcome."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666), "ab") as file:
            lines = list(summary(Screen(file.fileno(), {}), report, whole=True))
            shown = [f"    {line[:_MAX_WIDTH]}" for line in lines[:_MAX_LINES]]
            rest = [f"    … and {len(lines) - _MAX_LINES:,} more lines"] if len(lines) > _MAX_LINES else []
            file.write("\n".join(["", f"### sandboxrun: {report.outcome}", "", *shown, *rest, "", ""]).encode())
    except OSError as error:
        screen.say(f"  note: the job summary was not written: {error.strerror}")
