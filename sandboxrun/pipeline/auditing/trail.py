"""What the audit trail and the ledger are told."""

import os
from collections.abc import Mapping

from msgspec.structs import asdict

from sandboxrun.pipeline.request import Caller
from sandboxrun.store import audit
from sandboxrun.store.ledger import is_shared
from sandboxrun.store.report import Report

_LEFT_OUT = ("schema", "notes")
# By the longest prefix of a finding's rule. Every other rule is about paths.
_PRODUCERS = {
    "admission": ("users", "requires", "task", "lockdown", "ledger"),
    "quota": ("quotas",),
    "check": ("checks",),
    "content scan": ("builtin.secret", "builtin.eval", "builtin.instructions"),
    "program listener": ("commands", "limits.commands"),
    "network": ("network", "credentials", "builtin.network", "limits.turns"),
    "supervisor": ("limits", "builtin.limit"),
    "git": ("git", "builtin.history", "builtin.uncommitted"),
    "promotion": ("builtin.conflict", "builtin.recovery"),
    "recovery ladder": ("recovery",),
}


def producer(rule: str) -> str:
    """The part of sandboxrun that makes such findings."""
    matches = [(len(start), name) for name, starts in _PRODUCERS.items() for start in starts if rule.startswith(start)]
    return max(matches)[1] if matches else "path judge"


def record(caller: Caller, state: str, event: str, report: Report) -> None:
    fields = {key: value for key, value in asdict(report).items() if key not in _LEFT_OUT}
    producers = {rule: producer(rule) for rule in {finding.rule for finding in report.findings}}
    findings = [asdict(finding) | {"producer": producers[finding.rule]} for finding in report.findings]
    # The uid is that of whoever acts now, who for an apply or an undo need not be the one who ran.
    fields = {"event": event, **fields, "uid": os.getuid(), "findings": findings}
    is_binding = report.outcome in ("promoted", "undone")
    if "ledger" in producers and not is_binding:  # it has just failed to answer
        audit.append(state, fields)
    else:
        append(caller, state, fields, is_binding=is_binding)


def append(caller: Caller, state: str, fields: Mapping[str, object], *, is_binding: bool = True) -> None:
    """A binding record is of a deed that must not be done without it. Any other is at least kept on this machine."""
    if is_shared(caller.environ):
        from sandboxrun.pipeline.admission.fleet import append_to_both

        append_to_both(caller, state, fields, is_binding=is_binding)
    else:
        audit.append(state, fields)


def append_deed(caller: Caller, state: str, fields: Mapping[str, object], *, is_binding: bool = True) -> None:
    """One that is done under no policy. It goes to every sink of its repository, or with none, of all."""
    append(caller, state, fields, is_binding=is_binding)
    if os.path.isdir(f"{state}/sinks"):
        from sandboxrun.pipeline.auditing.sinks import tell_known_sinks

        tell_known_sinks(caller, state, fields.get("repo"))


def scope(caller: Caller, repo: str) -> str:
    """What the ledger calls the repository."""
    if not is_shared(caller.environ):
        return repo
    from sandboxrun.pipeline.admission.fleet import shared_scope

    return shared_scope(caller, repo)
