"""Quotas: how much a sliding window has room for."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from sandboxrun.errors import PolicyError
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.schema import Quota
from sandboxrun.policy.units import parse_time, show_time


class Allowance(Struct, frozen=True):
    quota: Quota
    limit: int
    seconds: float
    source: str

    @property
    def account(self) -> str:
        """Layers and policies that count the same thing under the same name share its record."""
        return f"{self.quota.name}:{self.quota.creates or ''}"


def allowances(policy: Policy, environ: Mapping[str, str]) -> list[Allowance]:
    found = []
    for layer in policy.layers:
        for number, quota in enumerate(layer.settings.quotas):
            source, override = layer.source(f"quotas[{number}]"), environ.get(quota.max_from_env or "", "").strip()
            if override and not (override.isascii() and override.isdecimal() and len(override) < 10):
                raise PolicyError(f"{source}: {quota.max_from_env} is not a whole number", "set it to one, or unset it")
            found.append(Allowance(quota, int(override or quota.max), parse_time(quota.per), source))
    return found


def judge_quota(allowance: Allowance, charges: Sequence[tuple[float, int]], wanted: int, now: float) -> Finding | None:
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
