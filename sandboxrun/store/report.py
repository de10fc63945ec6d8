"""The report on a run, as `--report` writes it."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.judge.changes import Creation, Kind, NewCommit, Op
from sandboxrun.judge.findings import Finding
from sandboxrun.sandbox.programs import Program

Outcome = Literal[
    "promoted", "unchanged", "failed", "refused", "held", "conflict", "denied", "stopped", "error", "undone"
]
EXIT_CODES: dict[Outcome, int] = {
    "promoted": 0,
    "unchanged": 0,
    "refused": 120,
    "held": 121,
    "conflict": 122,
    "denied": 123,
    "stopped": 124,
    "error": 125,
    "undone": 0,  # only `undo` reports this
}


class ChangedPath(Struct, frozen=True, gc=False):
    path: str
    op: Op
    kind: Kind


class Problem(Struct, frozen=True):
    message: str
    hint: str


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    run: str | None = None
    outcome: Outcome = "error"
    exit_code: int = 125
    command: Program
    repo: str | None = None
    policy: str | None = None
    policy_hash: str | None = None
    uid: int | None = None
    user: str | None = None
    labels: dict[str, str] = {}
    task: str | None = None
    parents: tuple[str, ...] = ()  # the nearest first
    required: dict[str, str] = {}  # each file that `requires` froze, with its SHA-256
    attempt: int = 1
    step: str = "finish"  # what the recovery ladder does next
    isolation: str | None = None
    workspace: str | None = None
    changes: tuple[ChangedPath, ...] = ()
    digest: str | None = None  # of the changes, with their content
    creations: tuple[Creation, ...] = ()
    touched: tuple[str, ...] = ()  # and undone
    discarded: tuple[str, ...] = ()
    commits: tuple[NewCommit, ...] = ()
    findings: tuple[Finding, ...] = ()
    commands: tuple[Program, ...] = ()
    network: tuple[dict[str, Any], ...] = ()
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: Problem | None = None


def with_outcome(report: Report, outcome: Outcome) -> Report:
    return replace(report, outcome=outcome, exit_code=EXIT_CODES.get(outcome, report.command.exit_code or 1))
