"""Why a request goes no further."""

from sandboxrun.judge.findings import Action
from sandboxrun.policy.hosts import Destination


class Refusal(Exception):
    """The command gets the status alone. The message is the operator's, and never holds a key."""

    def __init__(
        self,
        status: int,
        message: str,
        to: Destination | None = None,
        rule: str = "builtin.network",
        action: Action = "warn",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.to = to
        self.rule = rule
        self.action = action  # on the run's changes


def denied(to: Destination, reason: str) -> Refusal:
    return Refusal(403, f"denied {to}: {reason}", to, "network.allow")


def unreachable(to: Destination, reason: str) -> Refusal:
    return Refusal(502, f"cannot reach {to}: {reason}", to, "network.allow")


def malformed(reason: str, status: int = 400) -> Refusal:
    return Refusal(status, f"refused a request: {reason}")


def cause(error: OSError) -> str:
    return error.strerror or str(error)
