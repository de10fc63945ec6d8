"""Who may run."""

from collections.abc import Iterator, Mapping

from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Policy


def judge_user(policy: Policy, user: str, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Every layer that has `users` must list them."""
    for layer in policy.layers:
        if (users := layer.settings.users) is None:
            continue
        from_env = environ.get(users.from_env or "", "").split(",")
        listed = {name.strip() for name in (*users.allow, *from_env)} - {""}
        if user not in listed:
            place = (
                f"set {users.from_env} to a comma-separated list with it" if users.from_env else "add it to users.allow"
            )
            cause = "is not listed" if listed else "is not admitted, since the list of users is empty"
            yield Finding("users", "refuse", f"user '{user}' {cause}; {place}", None, layer.source("users"))
