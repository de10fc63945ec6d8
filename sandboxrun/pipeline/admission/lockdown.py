"""Stopping everything: no new run, no connection, no promotion."""

import os
from collections.abc import Sequence
from contextlib import closing

from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Action, Finding
from sandboxrun.pipeline.auditing.trail import append_deed
from sandboxrun.pipeline.place import refuse_nesting
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.hosts import HostRule, parse_rules
from sandboxrun.store.ledger import Ledger, Unreachable, open_ledger
from sandboxrun.store.state import open_state, state_path

_LOCK = ("", "lockdown")  # of no one repository


def set_lockdown(caller: Caller, *, is_on: bool, exempt: Sequence[str] = ()) -> None:
    refuse_nesting()
    try:
        _rules(exempt)
    except ValueError as error:
        raise UsageError(f"--except: {error}") from None
    state = open_state(state_path(caller.environ, caller.cwd))
    record = {"event": "lockdown", "outcome": "on" if is_on else "off", "except": exempt, "uid": os.getuid()}
    with closing(open_ledger(state, caller.environ)) as ledger:
        if is_on:  # a trail that cannot be written must not keep it from starting, only from ending
            ledger.lock(*_LOCK, " ".join(exempt))
        append_deed(caller, state, record, is_binding=not is_on)
        if not is_on:
            ledger.unlock(*_LOCK)


def exemptions(ledger: Ledger) -> tuple[HostRule, ...] | None:
    """None while lockdown is off."""
    entries = ledger.why_locked(*_LOCK)
    return None if entries is None else _rules(entries.split())


def _rules(entries: Sequence[str]) -> tuple[HostRule, ...]:
    return tuple(rule for entry in entries for rule in parse_rules(entry))


def unreachable(error: Unreachable, action: Action) -> Finding:
    return Finding("ledger", action, f"{error.message}; {error.hint}")


def lockdown_findings(caller: Caller, state: str, action: Action) -> list[Finding]:
    try:
        with closing(open_ledger(state, caller.environ)) as ledger:
            if exemptions(ledger) is None:
                return []
    except Unreachable as error:
        return [unreachable(error, action)]
    return [Finding("lockdown", action, "lockdown is on; end it with `sandboxrun lockdown off`")]
