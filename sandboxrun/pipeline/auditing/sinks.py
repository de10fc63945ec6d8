"""Handing the audit records to a policy's sinks, without waiting for any of them."""

import sys
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun.errors import HostError, SandboxrunError, explained
from sandboxrun.fs.spawn import detach
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.auditing.sink_command import host_environment, vetted
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.sinks import Sink
from sandboxrun.store import outbox


def tell_sinks(caller: Caller, state: str, repo: str, policy: Policy, policy_hash: str) -> None:
    """A sink's trouble is a warning, and changes no outcome."""
    for layer in policy.layers:
        for number, sink in enumerate(layer.settings.audit.sinks):
            if problem := _tell(state, outbox.Address(sink, repo), policy_hash, caller.environ):
                source = layer.source(f"audit.sinks[{number}]")
                caller.notify(Finding("audit.sinks", "warn", f"{sink.name} {problem}", source=source))


def tell_known_sinks(caller: Caller, state: str, repo: object) -> None:
    """Those that runs have named: of one repository, or for None, of all."""
    for folder in outbox.outboxes(state):
        with suppress(SandboxrunError, OSError):
            address = outbox.address_of(folder)
            if repo in (None, address.repo) and (problem := _tell(state, address, None, caller.environ)):
                caller.notify(Finding("audit.sinks", "warn", f"{address.sink.name} {problem}"))


def _tell(state: str, address: outbox.Address, policy_hash: str | None, environ: Mapping[str, str]) -> str:
    secrets = {name: environ.get(name, "") for name in address.sink.variables}
    environ = host_environment(environ, address.repo) | secrets
    try:
        folder = outbox.subscribe(state, address, policy_hash)
        _check_usable(address.sink, environ, address.repo)
        earlier = outbox.progress_of(folder).problem
        detach([sys.executable, "-I", "-m", "sandboxrun.pipeline.auditing.delivery", state, folder], environ)
    except (SandboxrunError, OSError) as error:
        return f"was not told: {explained(error).message}. Its records wait for `sandboxrun audit flush`"
    return f"failed last time ({earlier}), and is being tried again" if earlier else ""


def _check_usable(sink: Sink, environ: Mapping[str, str], repo: str) -> None:
    if sink.command:
        vetted(sink.command, environ, repo)
    if unset := [name for name in sink.variables if not environ.get(name)]:
        raise HostError(f"{unset[0]} is not set")
