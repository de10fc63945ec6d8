"""The report on a run, as `--report` writes it."""

from typing import Any, Literal

from msgspec import Struct

from sandboxrun.judge.changes import Kind, Op
from sandboxrun.judge.findings import Finding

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


class Program(Struct, frozen=True):
    argv: tuple[str, ...]
    exit_code: int | None = None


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
    isolation: str | None = None
    workspace: str | None = None
    changes: tuple[ChangedPath, ...] = ()
    discarded: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    commands: tuple[Program, ...] = ()
    network: tuple[dict[str, Any], ...] = ()
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    error: Problem | None = None
