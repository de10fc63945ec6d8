"""The hints that tell the user how to allow something that was denied."""

import shlex
from typing import Literal

type GrantKind = Literal["host", "mount", "reveal", "env", "credential"]
GRANT_KEYS: dict[GrantKind, str] = {
    "host": "network.allow",
    "mount": "mounts",
    "reveal": "reveal",
    "env": "env.pass",
    "credential": "credentials",
}
GRANT_OPTIONS: dict[GrantKind, str] = {kind: f"--{kind}" for kind in GRANT_KEYS} | {"host": "--allow-host"}


def grant_command(kind: GrantKind, value: str) -> str:
    return shlex.join(["sandboxrun", "allow", kind, *["--"] * value.startswith("-"), value])


def grant_hint(kind: GrantKind, value: str, policy_file: str | None) -> str:
    """Say how to allow something. `policy_file` is None under the default policy, the only one that grants widen."""
    if policy_file:
        return f"to allow it, add {value!r} to {GRANT_KEYS[kind]} in {policy_file}"
    return f"to allow it: {grant_command(kind, value)}"
