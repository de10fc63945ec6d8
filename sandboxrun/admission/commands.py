"""Getting a credential from its `from_command`, which runs on the host."""

import os
import subprocess

from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs.host import on_path
from sandboxrun.fs.paths import is_within
from sandboxrun.policy.grants import named_credentials
from sandboxrun.policy.items import Credential
from sandboxrun.policy.keys import Rule
from sandboxrun.repo.host_programs import host_environment
from sandboxrun.repo.state import home_folder
from sandboxrun.secrets.detectors import Secret

_SECONDS = 120  # a password manager may wait for its owner


def fetch_credential(caller: Caller, rule: Rule[Credential], repo: str) -> None:
    """Put the command's output into the credential's variable, which makes it a known secret."""
    name, (program, *arguments) = rule.value.env, rule.value.from_command or ("",)
    where, hint = f"credentials: {name} is not set, and `{program}`", f"correct that, or set {name}"
    for grant in (grant for grant, credential in named_credentials().items() if credential == rule.value):
        hint += f", or do without: sandboxrun allow --remove credential {grant}"
    environ = host_environment(caller.environ, repo)
    program = home_folder(environ) + program[1:] if program.startswith("~/") else program
    path = program if "/" in program else next(iter(on_path(program, environ, "/")), "")
    if not os.path.isfile(path) or is_within(os.path.realpath(path), repo):
        raise UsageError(f"{where} is not installed outside the repository", hint)
    try:
        result = subprocess.run(
            [path, *arguments],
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
