"""Whether a granted run may start: its user, its task, its preconditions and its quota."""

import os
from contextlib import closing

from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.judge.admission import judge_user
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.admission.admit import Grant, claimed_user, narrowed
from sandboxrun.pipeline.admission.lockdown import lockdown_findings, unreachable
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.auditing.trail import append_deed, scope
from sandboxrun.pipeline.place import Place, open_place
from sandboxrun.pipeline.request import Caller
from sandboxrun.store.ledger import Unreachable, open_ledger


def enter(grant: Grant) -> tuple[Grant, list[Finding]]:
    """The grant, with what it requires frozen; and every reason to deny it."""
    try:
        return _enter(grant)
    except Unreachable as error:
        return grant, [unreachable(error, "refuse")]


def _enter(grant: Grant) -> tuple[Grant, list[Finding]]:
    request, policy = grant.request, grant.policy
    denials = lockdown_findings(request.caller, grant.place.state, "refuse")
    if any(denial.rule == "ledger" for denial in denials):
        return grant, denials
    denials += [*judge_user(policy, claimed_user(request), request.caller.environ), *_task_lock(grant)]
    if not denials and any(layer.settings.requires for layer in policy.layers):
        from sandboxrun.pipeline.appraisal.checks import check_requirements

        required = check_requirements(policy, grant.place.repo, request.caller)
        denials += required.findings
        grant = replace(narrowed(grant, (*grant.sources, required.layer)), required=required.frozen)
    if not denials and any(layer.settings.quotas for layer in policy.layers):
        from sandboxrun.pipeline.admission.quotas import charge_run

        denials += charge_run(request.caller, grant.place, policy, claimed_user(request))
    return grant, denials


def _task_lock(grant: Grant) -> list[Finding]:
    task, caller = grant.request.task, grant.request.caller
    with closing(open_ledger(grant.place.state, caller.environ)) as ledger:
        reason = task and ledger.why_locked(scope(caller, grant.place.repo), task)
    return [Finding("task", "refuse", f"{reason}; release it with `sandboxrun unlock {task}`")] if reason else []


def lock_task(caller: Caller, place: Place, task: str, run: str | None) -> None:
    with closing(open_ledger(place.state, caller.environ)) as ledger:
        ledger.lock(scope(caller, place.repo), task, f"task '{task}' was terminated by a security finding in run {run}")


def unlock_task(caller: Caller, task: str) -> None:
    place = open_place(caller)
    with closing(open_ledger(place.state, caller.environ)) as ledger:
        if not ledger.why_locked(name := scope(caller, place.repo), task):
            raise UsageError(f"task '{task}' is not locked in {place.repo}", "check its name, and the repository")
        fields = {"event": "unlock", "task": redacted(caller, task), "uid": os.getuid(), "repo": place.repo}
        append_deed(caller, place.state, fields)
        ledger.unlock(name, task)
