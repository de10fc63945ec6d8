"""What the audit trail is told."""

import os

from sandboxrun.store import audit
from sandboxrun.store.report import Report


def record(state: str, event: str, report: Report) -> None:
    audit.append(
        state,
        {
            "event": event,
            "run": report.run,
            "outcome": report.outcome,
            "exit_code": report.exit_code,
            "uid": os.getuid(),
            "repo": report.repo,
            "policy": report.policy,
            "command": report.command,
            "changes": report.changes,
            "discarded": report.discarded,
            "commits": report.commits,
            "findings": report.findings,
            "network": report.network,
            "error": report.error,
        },
    )
