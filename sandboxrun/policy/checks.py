"""The keys of `checks` and `requires`."""

from typing import Any, Literal

from msgspec import Struct

from sandboxrun.policy.values import Pattern, Patterns


class Check(Struct, frozen=True):
    name: str
    files: Patterns = ()
    beside: Pattern | None = None
    if_exists: Pattern | None = None
    forbid: dict[str, Any] = {}
    schema: Any = None
    require_text: str | None = None
    added_lines: str | None = None
    removed_lines: str | None = None
    run: tuple[str, ...] = ()
    action: Literal["refuse", "hold", "warn"] = "refuse"


class Requirement(Struct, frozen=True):
    name: str
