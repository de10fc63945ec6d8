"""Starting the delivery of audit records to sinks."""

import sys
from collections.abc import Mapping

from sandboxrun import log
from sandboxrun.audit import outbox
from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, SandboxrunError, as_user_error
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.process import detach
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.host_programs import checked_argv, host_environment


def notify_sinks(caller: Caller, state: str, repo: str, policy: Policy, policy_hash: str) -> None:
    """Start a delivery for each of the policy's sinks. A sink's trouble is a warning, and changes no outcome."""
    for rule in policy.audit.sinks:
        if problem := _start_delivery(state, outbox.Address(rule.value, repo), policy_hash, caller.environ):
            caller.notify(Finding(rule.key, "warn", f"{rule.value.name} {problem}", source=rule.source))


def notify_known_sinks(caller: Caller, state: str, repo: object) -> None:
    """Start a delivery for each sink that earlier runs named for this repository or, with None, for any repository."""
    for folder in outbox.outboxes(state):
        with log.best_effort(f"notify the sink of {folder}", SandboxrunError, OSError):
            address = outbox.address_of(folder)
            if repo in (None, address.repo) and (problem := _start_delivery(state, address, None, caller.environ)):
                caller.notify(Finding("audit.sinks", "warn", f"{address.sink.name} {problem}"))


def _start_delivery(state: str, address: outbox.Address, policy_hash: str | None, environ: Mapping[str, str]) -> str:
    """Start the process that delivers to one sink. Return the text of a warning, or "" if all is well."""
    secrets = {name: environ.get(name, "") for name in address.sink.variables}
    environ = host_environment(environ, address.repo) | secrets
    try:
        folder = outbox.subscribe(state, address, policy_hash)
        if address.sink.command:
            checked_argv(address.sink.command, environ, address.repo)
        if unset := [name for name, value in secrets.items() if not value]:
            raise HostError(f"{unset[0]} is not set")
        earlier = outbox.progress_of(folder).problem
        detach([sys.executable, "-I", "-m", "sandboxrun.audit.delivery", state, folder], environ)
    except (SandboxrunError, OSError) as error:
        return f"was not told: {as_user_error(error).message}. Its records wait for `sandboxrun audit flush`"
    return f"failed last time ({earlier}), and is being tried again" if earlier else ""
