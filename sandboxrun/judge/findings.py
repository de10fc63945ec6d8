"""What a rule has to say about a run."""

from typing import Literal

from msgspec import Struct

Action = Literal["refuse", "hold", "warn"]


class Finding(Struct, frozen=True):
    rule: str  # the policy key, or builtin.NAME
    action: Action
    message: str
    path: str | None = None
    source: str | None = None  # the policy's file:line
