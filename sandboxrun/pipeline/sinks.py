"""Handing the audit records to a policy's sinks, without waiting for any of them."""

import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from sandboxrun.errors import HostError, SandboxrunError, explained
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.sink_command import host_environment, vetted
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.sinks import Sink
from sandboxrun.store import outbox
from sandboxrun.store.audit_reader import open_trail
from sandboxrun.store.audit_search import Query, search

_CONCURRENT_RECORDS = 10_000


def tell_sinks(caller: Caller, state: str, repo: str, policy: Policy) -> None:
    """A sink's trouble is a warning, and changes no outcome."""
    policy_hash = _recorded_hash(state, repo, policy)
    for layer in policy.layers:
        for number, sink in enumerate(layer.settings.audit.sinks):
            if policy_hash and (problem := _tell(state, outbox.Address(sink, repo), policy_hash, caller.environ)):
                source = layer.source(f"audit.sinks[{number}]")
                caller.notify(Finding("audit.sinks", "warn", f"{sink.name} {problem}", source=source))


def _recorded_hash(state: str, repo: str, policy: Policy) -> str | None:
    """The policy's hash, from the record that this thread has just written. None if that could not be written."""
    with suppress(OSError), open_trail(state) as trail:
        recent = islice(trail.lines_backwards(), _CONCURRENT_RECORDS)
        for _, _, record in search(recent, Query(fields={"repo": repo})):
            if record.get("pid") == threading.get_native_id() and record.get("policy_hash"):
                is_ours = record.get("policy") in [layer.path for layer in policy.layers]
                return str(record["policy_hash"]) if is_ours else None
    return None


def _tell(state: str, address: outbox.Address, policy_hash: str, environ: Mapping[str, str]) -> str:
    secrets = {name: environ.get(name, "") for name in address.sink.variables}
    environ = host_environment(environ, address.repo) | secrets
    try:
        folder = outbox.subscribe(state, address, policy_hash)
        _check_usable(address.sink, environ, address.repo)
        earlier = outbox.progress_of(folder).problem
        _detach([sys.executable, "-I", "-m", "sandboxrun.pipeline.delivery", state, folder], environ)
    except (SandboxrunError, OSError) as error:
        return f"was not told: {explained(error).message}. Its records wait for `sandboxrun audit flush`"
    return f"failed last time ({earlier}), and is being tried again" if earlier else ""


def _check_usable(sink: Sink, environ: Mapping[str, str], repo: str) -> None:
    if sink.command:
        vetted(sink.command, environ, repo)
    if unset := [name for name in sink.variables if not environ.get(name)]:
        raise HostError(f"{unset[0]} is not set")


def _detach(argv: list[str], environ: Mapping[str, str]) -> None:
    """The shell exits at once, which leaves us no child to wait for."""
    null, shell = subprocess.DEVNULL, ["/bin/sh", "-c", '"$@" &', "sh", *argv]
    subprocess.call(shell, stdin=null, stdout=null, stderr=null, cwd="/", env=environ, start_new_session=True)
