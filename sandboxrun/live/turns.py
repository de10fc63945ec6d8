"""An agent's turns. Its signal comes from inside, so it is no more than a request to judge, at a limited rate."""

import socket
import time
from contextlib import suppress

from sandboxrun.judge.findings import is_security_finding
from sandboxrun.store.runs import Report

_BURST, _PER_SECOND = 20, 4.0
_MAX_REASONS = 10
_SIGNAL_SECONDS = 1.0


class RateLimit:
    """A token bucket."""

    def __init__(self) -> None:
        self._tokens, self._moment = float(_BURST), time.monotonic()

    def wait(self) -> float:
        """Return how many seconds are left until another request may be served."""
        now = time.monotonic()
        self._tokens, self._moment = min(self._tokens + (now - self._moment) * _PER_SECOND, _BURST), now
        return max(1 - self._tokens, 0) / _PER_SECOND

    def take(self) -> None:
        self._tokens -= 1


class TurnMessages:
    """Words the result of each turn. The agent hears of each finding only once, so that it cannot loop."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str | None]] = set()

    def about(self, report: Report) -> tuple[str, str]:
        """Return what to tell the person and the agent. Either may be empty."""
        if report.outcome in ("promoted", "unchanged"):
            self._told.clear()
            return _landed_line(report), ""
        findings = [finding for finding in report.findings if finding.action != "warn"]
        reasons = [_printable(f"{f.path}: {f.message}" if f.path else f.message) for f in findings[:_MAX_REASONS]]
        reasons += [f"and {len(findings) - _MAX_REASONS:,} more"] if len(findings) > _MAX_REASONS else []
        reasons += [_printable(f"{report.error.message} ({report.error.hint})")] if report.error else []
        is_final = any(map(is_security_finding, findings))
        option = " --only-allowed" if is_final else {"held": "", "conflict": " --markers"}.get(report.outcome)
        step = f"show {report.run}" if option is None else f"apply {report.run}{option}"
        person = f"sandboxrun: {report.outcome}, this turn did not land: {'; '.join(reasons)}. Next: sandboxrun {step}"
        news = {(finding.rule, finding.path) for finding in findings} - self._told
        self._told |= news
        if not news or is_final or report.outcome not in ("refused", "held"):
            return person, ""
        return person, _for_agent(report.outcome, reasons)


def read_signal(connection: socket.socket) -> str:
    connection.settimeout(_SIGNAL_SECONDS)
    with suppress(OSError):  # the hook has gone, or says nothing
        return connection.recv(16).decode(errors="replace").strip()
    return ""


def _landed_line(report: Report) -> str:
    files, commits = sum(c.kind != "dir" for c in report.changes), sum(bool(c.branch) for c in report.commits)
    counts = [f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in ((files, "file"), (commits, "commit")) if n]
    merged = [f"merged with your changes: {', '.join(report.merged[:_MAX_REASONS])}"] if report.merged else []
    warnings = [f"{f.path}: {f.message}" for f in report.findings[:_MAX_REASONS] if f.path]
    if report.outcome == "unchanged":
        return ""
    return _printable(
        "; ".join([f"sandboxrun: landed {' and '.join(counts) or 'this turn'}", *merged, *warnings, *report.notes])
    )


def _for_agent(outcome: str, reasons: list[str]) -> str:
    listed = "".join(f"- {reason}\n" for reason in reasons)
    if outcome == "held":
        advice = "If the task does not need these changes, put those paths back. Otherwise say so, and stop."
        return f"sandboxrun held your changes until the user approves them, so none has landed:\n{listed}{advice}"
    advice = "Put those paths back as they were, or correct them, and leave your other changes in place."
    return f"sandboxrun refused your changes, so none has landed:\n{listed}{advice}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:2000])
