"""The requests that a gateway serves, each written as a method and a path, such as `GET /v1/models/*`."""

import re
from collections.abc import Sequence

from sandboxrun.policy.patterns import matches_wildcards

# Some servers take the method from one of these headers or parameters instead of from the request line.
_METHOD_OVERRIDES = ("method", "httpmethod", "xhttpmethod", "xhttpmethodoverride", "xmethodoverride")
_PLAIN_NAME = r"(?!\.+$)[A-Za-z0-9_.:@+=,~\[\]-]+"
_MAX_SHOWN = 200


def check_route(text: str) -> None:
    method, _, path = text.partition(" ")
    if not re.fullmatch("[A-Z]+", method) or "**" in path or _names(path.replace("*", "x")) is None:
        raise ValueError("write a method and a plain path, such as `POST /v1/messages` or `GET /v1/models/*`")


def route_fault(routes: Sequence[str], method: str, target: str, header_names: Sequence[str]) -> str | None:
    """Say why a request is not on one of the routes, or return None if it is. `target` is its path and its query."""
    path, _, query = target.partition("?")
    # A long path is left out rather than cut, since half of a secret could not be redacted.
    request = f"{method} {path}" if len(method + path) <= _MAX_SHOWN else "a long request"
    if (names := _names(path)) is None or "#" in query:
        return f"{request} has a path that servers could read in different ways"
    parameters = [_decoded(pair.partition("=")[0]) for pair in re.split("[&;]", query)]
    if any(re.sub("[^a-z]", "", name.lower()) in _METHOD_OVERRIDES for name in (*header_names, *parameters)):
        return f"{request} asks the server to use another method"
    if not any(_matches(route, method, names) for route in routes):
        return f"{request} is not among the `routes` of the agent's profile, which are those that a conversation needs"
    return None


def _names(path: str) -> list[str] | None:
    """Return the decoded components of a path, or None if it is ambiguous. A final slash is ignored."""
    names = [_decoded(name) for name in path.removesuffix("/").split("/")[1:]]
    return names if path.startswith("/") and all(re.fullmatch(_PLAIN_NAME, name) for name in names) else None


def _matches(route: str, method: str, names: list[str]) -> bool:
    listed_method, _, path = route.partition(" ")
    patterns = path.removesuffix("/").split("/")[1:]
    return method == listed_method and len(patterns) == len(names) and all(map(matches_wildcards, patterns, names))


def _decoded(text: str) -> str:
    from urllib.parse import unquote  # a run that makes no request is spared its import

    return unquote(text)
