"""Quotas: finding the new files that they count, and charging runs and files against a sliding window."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from sandboxrun import log
from sandboxrun.admission.locks import ledger_of, ledger_scope
from sandboxrun.caller import Caller
from sandboxrun.checks.files import follow, matching
from sandboxrun.checks.runner import field_of
from sandboxrun.errors import PolicyError
from sandboxrun.fs.paths import name_of, parent_of
from sandboxrun.judge.changes import Change, Creation
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import Verdict
from sandboxrun.policy.items import Quota
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.patterns import AllowPatterns
from sandboxrun.policy.schema import Policy
from sandboxrun.policy.text import nfc
from sandboxrun.policy.values import parse_time, show_time
from sandboxrun.repo.state import Location, RunFolder
from sandboxrun.store.sqlite_ledger import Unreachable
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import TreeState


def find_creations(
    policy: Policy, before: TreeState, after: TreeState, changes: Sequence[Change]
) -> dict[str, tuple[Creation, ...]]:
    """Return the new files that each `creates` quota counts, by its account."""
    return {
        quota.account: tuple(_creation(quota, after, path) for path in _created(quota.creates, before, after, changes))
        for quota in (rule.value for rule in reversed(policy.quotas))
        if quota.creates
    }


def charge_run(caller: Caller, location: Location, policy: Policy, user: str) -> list[Finding]:
    """Count a run as it starts, since otherwise any number could start at once. Return the denials."""
    amounts = {rule.value.account: 1 for rule in policy.quotas if not rule.value.creates}
    return _charge(caller, location, policy, user, amounts, receipt="")


@contextmanager
def charge_creations(
    repository: Repository, run: RunFolder, verdict: Verdict, user: str, moves_refs: bool
) -> Iterator[list[Finding]]:
    """Charge for the verdict's new files, and yield the refusals. The charge is refunded if the block raises."""
    amounts = {account: len(files) for account, files in verdict.creations.items()}
    receipt = _promotion_receipt(run) if verdict.changes or moves_refs else ""
    location = Location(repository.path, run.state)
    refusals = _charge(repository.caller, location, repository.policy, user, amounts, receipt)
    try:
        yield refusals
    except BaseException:
        refund(repository.caller, run)
        raise


def refund(caller: Caller, run: RunFolder) -> None:
    """Take back the charge for a failed promotion. If the ledger is unreachable the charge stands, which is safe."""
    with log.best_effort("refund a quota", Unreachable), ledger_of(caller, run.state) as ledger:
        ledger.refund(_promotion_receipt(run))


def _promotion_receipt(run: RunFolder) -> str:
    """Name the run's next promotion. The name lasts until one commits, so recovery can refund one that did not."""
    record = f"{run.folder}/landed.json"
    return f"{run.id}:{os.stat(record).st_mtime_ns if os.path.exists(record) else 0}"


def _charge(
    caller: Caller, location: Location, policy: Policy, user: str, amounts: Mapping[str, int], receipt: str
) -> list[Finding]:
    """Charge each account its amount. If any quota lacks room, charge nothing and return the refusals."""
    quotas = [(rule.value, _limit(rule, caller.environ), rule.source) for rule in policy.quotas]
    accounts = {quota.account for quota, _, _ in quotas if amounts.get(quota.account)}
    if not accounts:
        return []
    refusals, scope = [], ledger_scope(caller, location.repo)
    with ledger_of(caller, location.state) as ledger, ledger.transaction():
        now = ledger.now()
        for quota, limit, source in quotas:
            if quota.account not in accounts:
                continue
            since = now - parse_time(quota.per)
            earlier = ledger.charges(scope, quota.account, user if quota.per_user else None, since)
            if message := _lack_of_room(quota, limit, earlier, amounts[quota.account], now):
                refusals.append(Finding("quotas", "refuse", message, None, source))
        for account in () if refusals else accounts:
            ledger.charge(scope, account, user, receipt, amounts[account])
    return refusals


def _limit(rule: Rule[Quota], environ: Mapping[str, str]) -> int:
    variable = rule.value.max_from_env
    override = environ.get(variable or "", "").strip()
    if override and not (override.isascii() and override.isdecimal() and len(override) < 10):
        raise PolicyError(f"{rule.source}: {variable} is not a whole number", "set it to one, or unset it")
    return int(override or rule.value.max)


def _lack_of_room(quota: Quota, limit: int, charges: Sequence[tuple[float, int]], wanted: int, now: float) -> str:
    """Say why `wanted` does not fit, or return "". `charges` are the window's times and amounts, the oldest first."""
    used = sum(amount for _, amount in charges)
    excess = used + wanted - limit
    if excess <= 0:
        return ""
    retry = "that is more than waiting can free"
    for moment, amount in charges:
        excess -= amount
        if excess <= 0:
            retry = f"retry in {show_time(math.ceil(moment + parse_time(quota.per) - now))}"
            break
    return f"'{quota.name}': {used} of {limit} per {quota.per} used, and this needs {wanted}; {retry}"


def _creation(quota: Quota, state: TreeState, path: str) -> Creation:
    is_named_by_folder = "*" not in os.path.splitext(name_of(str(quota.creates)))[0]
    name = (is_named_by_folder and name_of(parent_of(path))) or name_of(path)
    return Creation(quota.name, path, name, field_of(state, path, quota.field) if quota.field else None)


def _created(pattern: str, before: TreeState, after: TreeState, changes: Sequence[Change]) -> list[str]:
    """List the new files that match the pattern, also by way of links, or in another case or normalization."""
    new = {c.path for c in changes if c.after and c.kind != "dir" and (not c.before or c.before.kind == "dir")}
    directly = AllowPatterns([Rule("quotas", nfc(pattern).casefold())], lambda _: False)
    names = {path: path for path in new if directly.match(nfc(path).casefold())}
    for path in sorted(matching(after, [pattern])) if len(names) < len(new) else ():
        folder, _, name = path.rpartition("/")
        if (real := f"{follow(after, folder).path}/{name}".lstrip("/")) in new:
            names.setdefault(real, path)
    links = (change.path for change in changes if change.after and change.kind == "symlink")
    return sorted({*names.values(), *(path for link in links for path in _behind_link(link, pattern, before, after))})


def _behind_link(link: str, pattern: str, before: TreeState, after: TreeState) -> list[str]:
    """List the matching paths that are new because a link to a folder gives each file there a further name."""
    target = follow(after, link).entry
    if not target or target.kind != "dir":
        return []
    paths = matching(after, [pattern], {link})
    return [path for path in paths if link in follow(after, path).visited and not follow(before, path).entry]
