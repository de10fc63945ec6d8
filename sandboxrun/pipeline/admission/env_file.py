"""`--env-file`: more of sandboxrun's own environment."""

import os

from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.load import read_file
from sandboxrun.policy.text import slip_in
from sandboxrun.workspace.env_text import parse_env


def with_env_file(caller: Caller, name: str) -> Caller:
    """Its entries win over the environment's."""
    found = parse_env(read_file(os.path.join(caller.cwd, name)))
    if found.unread:
        number, line = found.unread[0]  # it may hold a secret, so it is not quoted
        if "\0" in line:
            raise UsageError(f"{name} is not UTF-8 text; it may be UTF-16", "save it as UTF-8")
        hint = slip_in(line, takes_tabs=True) or "check its quotes, or start it with #"
        raise UsageError(f"{name}:{number}: this is not NAME=value", hint)
    entries = dict(found.entries)
    return replace(caller, environ={**caller.environ, **entries}, env_file=entries)
