"""Quotas: how much a sliding window has room for, and charging it."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from msgspec import Struct

from sandboxrun import log
from sandboxrun.admission.locks import ledger_scope
from sandboxrun.caller import Caller
from sandboxrun.errors import PolicyError
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.items import Quota
from sandboxrun.policy.schema import Policy
from sandboxrun.policy.values import parse_time, show_time
from sandboxrun.repo.state import Location, RunFolder
from sandboxrun.store.ledger import open_ledger
from sandboxrun.store.sqlite_ledger import Unreachable


class Allowance(Struct, frozen=True):
    """A quota with its limit and its window worked out."""

    quota: Quota
    limit: int
    seconds: float
    source: str | None


def _allowances(policy: Policy, environ: Mapping[str, str]) -> Iterator[Allowance]:
    for rule in policy.quotas:
        quota, override = rule.value, environ.get(rule.value.max_from_env or "", "").strip()
        if override and not (override.isascii() and override.isdecimal() and len(override) < 10):
            problem = f"{rule.source}: {quota.max_from_env} is not a whole number"
            raise PolicyError(problem, "set it to one, or unset it")
        yield Allowance(quota, int(override or quota.max), parse_time(quota.per), rule.source)


def charge_run(caller: Caller, location: Location, policy: Policy, user: str) -> list[Finding]:
    """Count a run as it starts, since otherwise any number could start at once. Return the denials."""
    amounts = {rule.value.account: 1 for rule in policy.quotas if not rule.value.creates}
    return charge(caller, location, policy, user, amounts, receipt="")


def charge(
    caller: Caller, location: Location, policy: Policy, user: str, amounts: Mapping[str, int], receipt: str
) -> list[Finding]:
    """Charge each account its amount. If any quota lacks room, charge nothing and return the refusals."""
    wanted = [each for each in _allowances(policy, caller.environ) if amounts.get(each.quota.account)]
    if not wanted:
        return []
    findings, scope = list[Finding](), ledger_scope(caller, location.repo)
    with closing(open_ledger(location.state, caller.environ)) as ledger, ledger.transaction():
        now = ledger.now()
        for each in wanted:
            earlier = ledger.charges(
                scope, each.quota.account, user if each.quota.per_user else None, now - each.seconds
            )
            findings += filter(None, [_judge_quota(each, earlier, amounts[each.quota.account], now)])
        for account in () if findings else {each.quota.account for each in wanted}:
            ledger.charge(scope, account, user, receipt, amounts[account])
    return findings


def promotion_receipt(run: RunFolder) -> str:
    """Name the run's next promotion. The name lasts until one commits, so recovery can refund one that did not."""
    record = f"{run.folder}/landed.json"
    return f"{run.id}:{os.stat(record).st_mtime_ns if os.path.exists(record) else 0}"


def refund(caller: Caller, run: RunFolder) -> None:
    """Take back the charge for a promotion that failed. If the ledger is away, the charge stands, which is safe."""
    with log.best_effort("refund a quota", Unreachable), closing(open_ledger(run.state, caller.environ)) as ledger:
        ledger.refund(promotion_receipt(run))


def _judge_quota(allowance: Allowance, charges: Sequence[tuple[float, int]], wanted: int, now: float) -> Finding | None:
    """`charges` are the times and amounts within the window, the oldest first."""
    used = sum(amount for _, amount in charges)
    excess = used + wanted - allowance.limit
    if excess <= 0:
        return None
    retry = "that is more than waiting can free"
    for moment, amount in charges:
        excess -= amount
        if excess <= 0:
            retry = f"retry in {show_time(math.ceil(moment + allowance.seconds - now))}"
            break
    quota = allowance.quota
    message = f"'{quota.name}': {used} of {allowance.limit} per {quota.per} used, and this needs {wanted}; {retry}"
    return Finding("quotas", "refuse", message, None, allowance.source)
