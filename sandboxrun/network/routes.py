"""Matching a request against a gateway's routes or a host's methods and paths. What is ambiguous never matches."""

import re
from collections.abc import Sequence
lazy from unicodedata import normalize
lazy from urllib.parse import unquote

from msgspec import Struct

from sandboxrun.policy.hosts import Destination, HostRule
from sandboxrun.policy.patterns import matches_wildcards

# Some servers take the method from one of these headers or parameters instead of from the request line.
_METHOD_OVERRIDES = ("method", "httpmethod", "xhttpmethod", "xhttpmethodoverride", "xmethodoverride")
# Only an ARN, by which Bedrock names a model, may hold an encoded slash.
_PLAIN_NAME = r"(?:arn:aws[A-Za-z0-9:-]+/)?(?!\.+$)[A-Za-z0-9_.:@+=,~\[\]-]+"
_MAX_SHOWN = 200
# Dots and spaces alone, a second encoding, a separator of some servers, or bytes that are no text.
_UNCLEAR_NAME = r"^[.\s]*$|%[0-9A-Fa-fu]|[/;\\?#\x00-\x1f\x7f\ufffd]"
_AMBIGUOUS = "has a path that servers could read in different ways"
_OVERRIDES = "asks the server to use another method"


def check_route(text: str) -> None:
    method, _, path = text.partition(" ")
    if not re.fullmatch("[A-Z]+", method) or "**" in path or _names(path.replace("*", "x")) is None:
        raise ValueError("write a method and a plain path, such as `POST /v1/messages` or `GET /v1/models/*`")


class RequestLine(Struct, frozen=True):
    method: str
    target: str  # the path and the query
    header_names: Sequence[str] = ()

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def __str__(self) -> str:
        """Describe the request. A long path is left out, since cutting it could leave half a secret unredacted."""
        return f"{self.method} {self.path}" if len(self.method + self.path) <= _MAX_SHOWN else "a long request"

    def overrides_method(self) -> bool:
        parameters = [unquote(pair.partition("=")[0]) for pair in re.split("[&;]", self.target.partition("?")[2])]
        names = (*self.header_names, *parameters)
        return any(
            "method" in name.lower() and re.sub("[^a-z]", "", name.lower()) in _METHOD_OVERRIDES for name in names
        )


def route_fault(routes: Sequence[str], request: RequestLine) -> str | None:
    """Say why a request is not on one of a gateway's routes, such as `GET /v1/models/*`, or return None if it is."""
    if (names := _names(request.path)) is None or "#" in request.target:
        return f"{request} {_AMBIGUOUS}"
    if request.overrides_method():
        return f"{request} {_OVERRIDES}"
    listed = (route.partition(" ") for route in routes)
    if not any(request.method == method and _matches(path, names) for method, _, path in listed):
        return f"{request} is not among the `routes` of the agent's profile, which are those that a conversation needs"
    return None


def rules_fault(rules: Sequence[HostRule], to: Destination, request: RequestLine) -> str | None:
    """Say why none of the rules permits a request, or return None if one does."""
    rules = [rule for rule in rules if rule.matches(to)]
    if any(not rule.is_limited for rule in rules):
        return None
    if request.overrides_method():
        return f"{request} {_OVERRIDES}"
    paths = [rule.paths for rule in rules if rule.methods is None or request.method in rule.methods]
    if None in paths:
        return None
    if not (readings := _readings(request.path)) or "#" in request.target:
        return f"{request} {_AMBIGUOUS}"
    patterns = [pattern for listed in paths for pattern in listed or ()]
    if all(any(_matches(pattern, names) for pattern in patterns) for names in readings):
        return None
    return f"{request} is not among the methods and paths that network.allow permits"


def _readings(path: str) -> list[list[str]]:
    """Return the components of a path with and without `%2f` as a slash, or nothing if it is ambiguous otherwise."""
    whole = [unquote(name) for name in path.removesuffix("/").split("/")[1:]]
    split = [part for name in whole for part in name.split("/")]
    # Some servers turn other Unicode forms of . and / into the plain ones.
    is_unclear = any(re.search(_UNCLEAR_NAME, normalize("NFKC", name)) for name in split)
    return [whole, split] if path.startswith("/") and not is_unclear else []


def _names(path: str) -> list[str] | None:
    """Return the decoded components of a path, or None if it is ambiguous. A final slash is ignored."""
    names = [unquote(name) for name in path.removesuffix("/").split("/")[1:]]
    return names if path.startswith("/") and all(re.fullmatch(_PLAIN_NAME, name) for name in names) else None


def _matches(path: str, names: list[str]) -> bool:
    """Match a pattern in which * is any part of one name, and ** is any number of names."""
    reached = {0}
    for pattern in path.removesuffix("/").split("/")[1:]:
        if pattern == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and matches_wildcards(pattern, names[at])}
    return len(names) in reached
