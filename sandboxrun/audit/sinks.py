"""Starting the delivery of audit records to sinks, and making sure that no run can influence a command sink."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from sandboxrun import log
from sandboxrun.audit import outbox
from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, SandboxrunError, as_user_error
from sandboxrun.fs.host import head, resolve_on_host
from sandboxrun.fs.paths import is_within
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.process import detach
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import home_folder

_MAX_SHEBANG_BYTES = len("#!") + 256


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


def host_environment(environ: Mapping[str, str], repo: str) -> dict[str, str]:
    """Return the environment without the entries of PATH, PYTHONPATH and the like that lead into the repository."""
    cleaned = {}
    for name, value in environ.items():
        if kept := [part for part in value.split(":") if not _passes_through(part, repo)]:
            cleaned[name] = ":".join(kept)
    folders = cleaned.get("PATH", os.defpath).split(":")
    return cleaned | {"PATH": ":".join(filter(os.path.isabs, folders)) or os.defpath}


def checked_argv(argv: Sequence[str], environ: Mapping[str, str], repo: str) -> list[str]:
    """Return the command with its program's full path. Raise if it uses the repository. Pass a `host_environment`."""
    home = home_folder(environ)
    name, *arguments = (home + word[1:] if word.startswith("~/") else word for word in argv)
    program = shutil.which(name, path=environ["PATH"])
    if not program:
        raise HostError(f"{name} is not a program outside the repository")
    shebang = re.match(rb"#!(.*\n?)", head(program, _MAX_SHEBANG_BYTES))
    interpreter = os.fsdecode(shebang[1]).replace("\0", "") if shebang else ""
    if any(_mentions(word, repo, home) for word in (program, interpreter, *arguments)):
        raise HostError("it names a file in the repository, which a run could have written; move that outside")
    return [program, *arguments]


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


def _passes_through(path: str, repo: str) -> bool:
    """Tell whether resolving the path from `/` enters the repository at any step, where a run could redirect it."""
    return any(is_within(f"/{step}", repo) for step in resolve_on_host(path).visited)


def _mentions(text: str, repo: str, home: str) -> bool:
    """Tell whether the text names a path in the repository, even inside `--file=PATH` or a shell script."""
    text = re.sub(r"~(?=/)|\$HOME\b|\$\{HOME\}", lambda _: home, text)
    words = {text, *re.split(r"""[\s=:;,|&<>()`'"]+""", text)}
    words |= {word[2:] for word in words if word.startswith("-")}
    return f"{repo}/" in text or any(_passes_through(word, repo) for word in words)
