"""Getting a credential from its `from_command`, which runs on the host."""

import os
import subprocess

from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, UsageError
from sandboxrun.policy.grants import named_credentials
from sandboxrun.policy.items import Credential
from sandboxrun.policy.keys import Rule
from sandboxrun.repo.host_programs import checked_argv, host_environment
from sandboxrun.secrets.detectors import Secret

_SECONDS = 120  # a password manager may wait for its owner


def fetch_credential(caller: Caller, rule: Rule[Credential], repo: str) -> None:
    """Put the command's output into the credential's variable, which makes it a known secret."""
    name, command = rule.value.env, rule.value.from_command or ("",)
    where, hint = f"credentials: {name} is not set, and `{command[0]}`", f"correct that, or set {name}"
    for grant in (grant for grant, credential in named_credentials().items() if credential == rule.value):
        hint += f", or do without: sandboxrun allow --remove credential {grant}"
    environ = host_environment(caller.environ, repo)
    try:
        argv = checked_argv(command, environ, repo)
    except HostError as error:
        raise UsageError(f"{where} cannot be run: {error.message}", hint) from None
    try:
        result = subprocess.run(
            argv,
            cwd="/",
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"{where} did not finish within {_SECONDS} s", hint) from None
    # Its output is never quoted, since it may hold a secret that we do not know yet.
    if result.returncode or len(lines := os.fsdecode(result.stdout).strip().splitlines()) != 1:
        fault = f"exited with {result.returncode}" if result.returncode else "did not print exactly one line"
        raise UsageError(f"{where} {fault}", f"run it yourself to see why; {hint}")
    caller.environ[name] = lines[0]
    caller.add_key(Secret(os.fsencode(lines[0]), name, is_certain=True))
