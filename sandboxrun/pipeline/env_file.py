"""`--env-file`: more of sandboxrun's own environment."""

import io
import os

from dotenv.parser import parse_stream
from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.load import read_file


def with_env_file(caller: Caller, name: str) -> Caller:
    """Its entries win over the environment's. Nothing in it is expanded."""
    entries = {}
    text = read_file(os.path.join(caller.cwd, name)).decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise UsageError(f"{name} is not UTF-8 text; it may be UTF-16", "save it as UTF-8")
    for binding in parse_stream(io.StringIO(text, newline=None)):
        if binding.error or (binding.key and binding.value is None):  # the line may hold a secret, so it is not quoted
            skipped = binding.original.string[: -len(binding.original.string.lstrip())]
            line = binding.original.line + skipped.count("\n")
            raise UsageError(f"{name}:{line}: this is not NAME=value", "check its quotes, or start it with #")
        if binding.key and binding.value is not None:
            entries[binding.key] = binding.value
    return replace(caller, environ={**caller.environ, **entries}, env_file=entries)
