"""Charging quotas."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.judge.checks.finding import State
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.quotas import Allowance, allowances, judge_quota
from sandboxrun.pipeline.auditing.trail import scope
from sandboxrun.pipeline.place import Place
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.schema import Quota
from sandboxrun.store.ledger import Ledger, Unreachable, open_ledger
from sandboxrun.store.report import Creation
from sandboxrun.store.runs import Run

Made = dict[Allowance, list[Creation]]


def charge_run(caller: Caller, place: Place, policy: Policy, user: str) -> list[Finding]:
    """A run counts from its start, or else any number could start at once."""
    wanted = {one: 1 for one in allowances(policy, caller.environ) if not one.quota.creates}
    with closing(open_ledger(place.state, caller.environ)) as ledger:
        return _charge(ledger, scope(caller, place.repo), wanted, user, "") if wanted else []


@contextmanager
def charged_creations(scene: Scene, made: Made, user: str) -> Iterator[list[Finding]]:
    """Under the promotion lock. With no finding the charge is made, and it is refunded if the block raises."""
    wanted = {one: len(files) for one, files in made.items() if files}
    with closing(open_ledger(scene.run.state, scene.caller.environ)) as ledger:
        charge = _receipt(scene.run)
        findings = _charge(ledger, scope(scene.caller, scene.survey.repo), wanted, user, charge) if wanted else []
        try:
            yield findings
        except BaseException:
            with suppress(Unreachable):  # the charge then stands, which exceeds no quota
                ledger.refund(charge)
            raise


def refund(caller: Caller, run: Run) -> None:
    """For a promotion that a crash cut short."""
    with suppress(Unreachable), closing(open_ledger(run.state, caller.environ)) as ledger:
        ledger.refund(_receipt(run))


def _receipt(run: Run) -> str:
    """Names the run's next promotion. It stays the same until one commits, so recovery can refund one that did not."""
    record = f"{run.folder}/landed.json"
    return f"{run.id}:{os.stat(record).st_mtime_ns if os.path.exists(record) else 0}"


def _charge(ledger: Ledger, name: str, wanted: dict[Allowance, int], user: str, charge: str) -> list[Finding]:
    findings: list[Finding] = []
    with ledger.transaction():
        now = ledger.now()
        for one, amount in wanted.items():
            earlier = ledger.charges(name, one.account, user if one.quota.per_user else None, now - one.seconds)
            findings += filter(None, [judge_quota(one, earlier, amount, now)])
        for account, amount in ({} if findings else {one.account: amount for one, amount in wanted.items()}).items():
            ledger.charge(name, account, user, charge, amount)
    return findings


def creations(scene: Scene, changes: Sequence[Change]) -> Made:
    counting = [one for one in allowances(scene.rules.policy, scene.caller.environ) if one.quota.creates]
    if not (counting and any(change.after for change in changes)):
        return {}
    from sandboxrun.judge.creations import created
    from sandboxrun.pipeline.appraisal.states import Landed, Present

    with Tree(scene.survey.repo) as repo, Tree(scene.run.files) as files:
        before = Present(repo)
        after = Landed(before, files, changes)
        return {
            one: [_creation(one.quota, after, path) for path in created(str(one.quota.creates), before, after, changes)]
            for one in counting
        }


def _creation(quota: Quota, state: State, path: str) -> Creation:
    *_, folder, name = f"/{path}".split("/")
    is_named_by_folder = "*" not in str(quota.creates).rpartition("/")[2]
    field = None
    if quota.field:
        from sandboxrun.pipeline.appraisal.checks import field_of

        field = field_of(state, path, quota.field)
    return Creation(quota.name, path, (is_named_by_folder and folder) or name, field)
