"""Stopping everything: no new run, no connection, no promotion."""

import os
from collections.abc import Sequence
from contextlib import closing

from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Action, Finding
from sandboxrun.pipeline.place import refuse_nesting
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.hosts import HostRule, parse_rules
from sandboxrun.store import audit
from sandboxrun.store.ledger import Ledger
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
    with closing(Ledger(state)) as ledger:
        if is_on:  # a trail that cannot be written must not keep it from starting, only from ending
            ledger.lock(*_LOCK, " ".join(exempt))
        audit.append(state, record)
        if not is_on:
            ledger.unlock(*_LOCK)


def exemptions(state: str) -> tuple[HostRule, ...] | None:
    """None while lockdown is off."""
    with closing(Ledger(state)) as ledger:
        entries = ledger.why_locked(*_LOCK)
    return None if entries is None else _rules(entries.split())


def _rules(entries: Sequence[str]) -> tuple[HostRule, ...]:
    return tuple(rule for entry in entries for rule in parse_rules(entry))


def lockdown_findings(state: str, action: Action) -> list[Finding]:
    if exemptions(state) is None:
        return []
    return [Finding("lockdown", action, "lockdown is on; end it with `sandboxrun lockdown off`")]
