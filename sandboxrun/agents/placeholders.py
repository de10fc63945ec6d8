"""The copy of a login that an agent gets: it has the same shape, holds no token, and never expires."""

import json
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from sandboxrun.network.plan import placeholder_for

_NEVER = 4102444800  # the year 2100


def claims_of(token: str) -> dict[str, Any] | None:
    """Return what a JWT states, or None for any other token."""
    with suppress(ValueError, RecursionError):
        _, payload, _ = token.split(".")
        claims = json.loads(urlsafe_b64decode(payload + "=="))
        return claims if isinstance(claims, dict) else None
    return None


def placeholder_like(token: str, shown_claims: Container[str]) -> str:
    """Return a placeholder for a token.

    Agents read their account from a JWT, so a JWT's placeholder is a JWT too, with only the `shown_claims`.
    """
    if (claims := claims_of(token)) is None:
        return placeholder_for("login")
    shown = {name: value for name, value in claims.items() if name in shown_claims} | {"exp": _NEVER}
    parts = json.dumps({"alg": "none", "typ": "JWT"}).encode(), json.dumps(shown).encode(), os.urandom(18)
    return ".".join(urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def disguised(content: Any, placeholders: Mapping[str, str], name: str = "") -> Any:
    """Return a login with a placeholder in place of each token, and with each time of expiry in the far future."""
    if isinstance(content, dict):
        return {key: disguised(value, placeholders, key) for key, value in content.items()}
    if isinstance(content, list):
        return [disguised(value, placeholders, name) for value in content]
    if isinstance(content, str):
        return placeholders.get(content, content)
    if "expir" in name.lower() and type(content) in (int, float) and content:
        return _NEVER if 1e9 < content < 1e11 else _NEVER * 1000  # it counts seconds, or milliseconds
    return content
