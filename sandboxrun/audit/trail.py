"""Writing records to the audit trail. Every record is redacted here."""

import os
from collections.abc import Mapping
from contextlib import closing

from msgspec.structs import asdict

from sandboxrun.audit import chain
from sandboxrun.caller import Caller
from sandboxrun.judge.findings import Finding, rule_info
from sandboxrun.policy.schema import Policy
from sandboxrun.store.ledger import is_shared, open_shared
from sandboxrun.store.runs import Report
from sandboxrun.store.sqlite_ledger import BadLedger, Unreachable
lazy from sandboxrun.audit.sinks import notify_known_sinks, notify_sinks

_LEFT_OUT = ("schema", "notes")


def record(caller: Caller, state: str, event: str, report: Report) -> Report:
    """Record a run, an apply or an undo. Return the report as it was recorded, which is the one to show and keep."""
    report = caller.redact(report)
    fields = {key: value for key, value in asdict(report).items() if key not in _LEFT_OUT}
    producers = {rule: rule_info(rule).producer for rule in {finding.rule for finding in report.findings}}
    findings = [asdict(finding) | {"producer": producers[finding.rule]} for finding in report.findings]
    fields = {"event": event, **fields, "findings": findings}
    is_binding = report.outcome in ("promoted", "undone")
    if "ledger" in producers and not is_binding:  # the shared ledger has just failed to answer
        chain.append(state, fields)
    else:
        _append(caller, state, fields, is_binding=is_binding)
    return report


def record_maintenance(caller: Caller, state: str, fields: Mapping[str, object], *, is_binding: bool = True) -> None:
    """Record what is done under no policy, such as a drop, a grant or a lockdown. Every known sink is told."""
    redacted = {key: value if key == "repo" else caller.redact(value) for key, value in fields.items()}
    _append(caller, state, redacted | {"uid": os.getuid()}, is_binding=is_binding)
    if os.path.isdir(f"{state}/sinks"):
        notify_known_sinks(caller, state, fields.get("repo"))


def deliver_to_sinks(caller: Caller, state: str, policy: Policy, report: Report) -> None:
    """Start the delivery to the policy's sinks, once the last record of a command is written."""
    if report.repo and report.policy_hash and policy.audit.sinks:
        notify_sinks(caller, state, report.repo, policy, report.policy_hash)


def _append(caller: Caller, state: str, fields: Mapping[str, object], *, is_binding: bool) -> None:
    """Write the record here and to any shared ledger. If the ledger fails, only a binding record raises the error.

    What a binding record describes must not happen without it. Any other record is at least kept on this machine.
    """
    if not is_shared(caller.environ):
        chain.append(state, fields)
        return
    is_recorded_here = False
    try:
        with closing(open_shared(state, caller.environ)) as ledger, ledger.transaction():
            last = ledger.execute("SELECT number, hash FROM sandboxrun_records ORDER BY number DESC LIMIT 1")
            number, previous = last[0] if last else (0, chain.FIRST)
            line, head = chain.hashed_line({**fields, "host": os.uname().nodename}, previous, ledger.now())
            ledger.execute("INSERT INTO sandboxrun_records VALUES (?, ?, ?)", number + 1, head, line.decode().rstrip())
            chain.append(state, fields)  # before the commit, so a failure of either nearly always leaves no record
            is_recorded_here = True
    except (BadLedger, Unreachable) as error:
        if is_binding:
            raise
        if not is_recorded_here:
            chain.append(state, fields)
        if isinstance(error, Unreachable):
            caller.notify(Finding("ledger", "warn", f"recorded on this machine only: {error.message}"))
