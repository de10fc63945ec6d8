"""Starting the delivery of audit records to sinks, and making sure that no run can influence a command sink."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sandboxrun.audit import outbox
from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, SandboxrunError, as_user_error
from sandboxrun.fs.host import resolve_on_host
from sandboxrun.fs.paths import is_within
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.process import detach
from sandboxrun.policy.items import Sink
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import home_folder


def notify_sinks(caller: Caller, state: str, repo: str, policy: Policy, policy_hash: str) -> None:
    """Start a delivery for each of the policy's sinks. A sink's trouble is a warning, and changes no outcome."""
    for rule in policy.audit.sinks:
        if problem := _tell(state, outbox.Address(rule.value, repo), policy_hash, caller.environ):
            caller.notify(Finding(rule.key, "warn", f"{rule.value.name} {problem}", source=rule.source))


def notify_known_sinks(caller: Caller, state: str, repo: object) -> None:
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
        detach([sys.executable, "-I", "-m", "sandboxrun.audit.delivery", state, folder], environ)
    except (SandboxrunError, OSError) as error:
        return f"was not told: {as_user_error(error).message}. Its records wait for `sandboxrun audit flush`"
    return f"failed last time ({earlier}), and is being tried again" if earlier else ""


def _check_usable(sink: Sink, environ: Mapping[str, str], repo: str) -> None:
    if sink.command:
        checked_argv(sink.command, environ, repo)
    if unset := [name for name in sink.variables if not environ.get(name)]:
        raise HostError(f"{unset[0]} is not set")


def passes_through(path: str, repo: str) -> bool:
    """Tell whether resolving the path from `/` enters the repository at any step, where a run could redirect it."""
    return any(is_within(f"/{step}", repo) for step in resolve_on_host(path).visited)


def _mentions(text: str, repo: str, home: str) -> bool:
    """Also inside `--file=PATH`, or a shell's script."""
    text = re.sub(r"~(?=/)|\$HOME\b|\$\{HOME\}", lambda _: home, text)
    words = {text, *re.split(r"""[\s=:;,|&<>()`'"]+""", text)}
    words |= {word[2:] for word in words if word.startswith("-")}
    return f"{repo}/" in text or any(passes_through(word, repo) for word in words)


def host_environment(environ: Mapping[str, str], repo: str) -> dict[str, str]:
    """Without the entries of PATH, PYTHONPATH and the like that lead into the repository."""
    cleaned = {}
    for name, value in environ.items():
        if kept := [part for part in value.split(":") if not passes_through(part, repo)]:
            cleaned[name] = ":".join(kept)
    folders = cleaned.get("PATH", os.defpath).split(":")
    return cleaned | {"PATH": ":".join(filter(os.path.isabs, folders)) or os.defpath}


def checked_argv(argv: Sequence[str], environ: Mapping[str, str], repo: str) -> list[str]:
    """With the program's whole path. `environ` is the host environment."""
    home = home_folder(environ)
    name, *arguments = (home + word[1:] if word.startswith("~/") else word for word in argv)
    program = shutil.which(name, path=environ["PATH"])
    if not program:
        raise HostError(f"{name} is not a program outside the repository")
    if any(_mentions(word, repo, home) for word in (program, _interpreter(program), *arguments)):
        raise HostError("it names a file in the repository, which a run could have written; move that outside")
    return [program, *arguments]


def _interpreter(program: str) -> str:
    try:
        with open(program, "rb") as file:
            return os.fsdecode(file.readline(256)).replace("\0", "") if file.read(2) == b"#!" else ""
    except OSError:
        return ""
