"""The command's environment, built from nothing."""

import os
import re
from collections.abc import Callable, Container, Mapping

from sandboxrun.policy.builtin import looks_secret
from sandboxrun.policy.layers import Policy

_ALWAYS = frozenset(
    """
    PATH TERM COLORTERM NO_COLOR FORCE_COLOR TZ LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_MESSAGES LC_MONETARY
    LC_NUMERIC LC_TIME
    """.split()  # noqa: SIM905
)


def passes(policy: Policy, name: str, value: str, hidden_names: Callable[[], Container[str]]) -> bool:
    """`hidden_names` gives the variables that hidden env files define, and is called only for a wildcard."""
    if name in _ALWAYS or name == "SANDBOXRUN_LEDGER":  # whoever has the ledger can lift quotas and lockdown
        return name in _ALWAYS
    lists = [layer.get("env.pass") or () for layer in policy.permitting("env.pass")]
    if not all(any(_matches(pattern, name) for pattern in patterns) for patterns in lists):
        return False
    if name in lists[0]:
        return True
    return not (
        looks_secret(name)
        or name in policy.secret_variables
        or re.search(r"://[^/\s]*@", value)
        or name in hidden_names()
    )


def _matches(pattern: str, name: str) -> bool:
    return pattern == name or ("*" in pattern and re.fullmatch(pattern.replace("*", ".*"), name) is not None)


def build_environment(
    policy: Policy, environ: Mapping[str, str], hidden_names: Callable[[], Container[str]]
) -> dict[str, str]:
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    passed = {name: value for name, value in environ.items() if passes(policy, name, value, hidden_names)}
    return {"PATH": os.defpath, "SHELL": shell} | passed | policy.base.settings.env.set


def proxy_variables(port: int) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1,localhost,::1"}
    return variables | {name.lower(): value for name, value in variables.items()}
