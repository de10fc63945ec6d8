"""Rewriting requests and replies with no I/O: dropping hop and forwarding headers, and adding and masking keys."""

import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_from_bytes

import h11

from sandboxrun.network.bodies import inflate
from sandboxrun.network.destinations import denied, malformed, unreachable
from sandboxrun.network.headers import (
    Message,
    content_encodings,
    header_values,
    header_words,
    is_login_field,
    is_websocket,
)
from sandboxrun.network.masking import mask, mask_stream, spellings_to_mask
from sandboxrun.network.plan import Gateway, parse_url
from sandboxrun.network.targets import Target

type Body = Iterator[bytes]
type _Headers = list[tuple[bytes, bytes]]

INFLATABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])  # one encoding alone: a stack of them is not undone
_HOP_BY_HOP = (b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings")
_FORWARDING = re.compile(
    rb"via|(x-)?forwarded.*|x-(original|remote)-.*|x-rewrite-url|x-host|(.*-)?(real|client|connecting|originating)-ip"
)
# An API may take its key under one of these names too, besides those of `is_login_field`.
_KEY_FIELD = re.compile(rb"(?i)secret|pass|credential|session|jwt|app_?id|access|^(k|t|code|sig)$|^x-(?!.*(meta|id$))")


def outbound(target: Target, request: h11.Request) -> h11.Request:
    if header_words(request, b"content-length") and header_words(request, b"transfer-encoding"):
        raise malformed("it has both Content-Length and Transfer-Encoding")
    headers = [
        (name, value)
        for name, value in _without(_end_to_end(request), b"host", b"expect")
        if not _FORWARDING.fullmatch(name.lower().replace(b"_", b"-"))  # many servers read _ as -
    ]
    if (hidden := target.hidden) and request.method.upper() in (b"TRACE", b"TRACK"):
        raise denied(target.url.to, "TRACE would echo a key")
    if hidden or target.has_turns:
        headers = [*_without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
    elif not target.permit.any_protocol and header_values(request, b"accept-encoding"):  # only these can be searched
        kinds = [kind for kind in header_words(request, b"accept-encoding") if kind in (b"gzip", b"deflate")]
        headers = [*_without(headers, b"accept-encoding"), (b"Accept-Encoding", b", ".join(kinds) or b"identity")]
    if is_websocket(request) and target.permits_websocket:
        headers = _without(headers, b"sec-websocket-extensions") + _upgrade_headers(request)  # they would compress it
    elif target.permit.any_protocol and not (target.url.tls or hidden) and header_words(request, b"upgrade"):
        headers += _upgrade_headers(request)
    return _with_host_and_keys(target, request.method, headers)


def inbound(target: Target, reply: h11.Response, body: Body) -> tuple[h11.Response, Body]:
    if reply.status_code == 407 and target.plain_proxy:
        raise unreachable(target.url.to, f"the proxy at {target.plain_proxy.at} answered 407")
    headers = _end_to_end(reply)
    if target.gateway:
        headers = [(n, _local_url(target.gateway, v) if n.lower() == b"location" else v) for n, v in headers]
    if (hidden := spellings_to_mask(target.hidden)) or target.has_turns:
        if encodings := content_encodings(reply):
            if encodings not in INFLATABLE:
                raise unreachable(target.url.to, "its reply has an encoding that cannot be searched for keys")
            headers = _without(headers, b"content-encoding", b"content-length")
            body = _inflated(target, body)
        headers = _masked(headers, hidden)
        body = mask_stream(body, hidden)
    return h11.Response(status_code=reply.status_code, reason=mask(reply.reason, hidden), headers=headers), body


def _local_url(gateway: Gateway, location: bytes) -> bytes:
    """Turn a URL below a gateway's upstream into the gateway's own, so that a client which follows it gets the key."""
    base, text = parse_url(gateway.upstream), location.decode("latin-1")
    prefix, scheme = base.path.partition("?")[0].rstrip("/"), "https:" if base.tls else "http:"
    start = scheme if text.startswith("//") else f"{scheme}//{base.authority}" if text.startswith("/") else ""
    address, mark, fragment = text.partition("#")
    with suppress(ValueError):  # it is relative, or no URL of ours
        url = parse_url(start + address)
        if (url.tls, url.to) == (base.tls, base.to) and re.match(rf"{re.escape(prefix)}([/?]|$)", url.path):
            rest = url.path.removeprefix(prefix).removeprefix("/")
            return f"http://127.0.0.1:{gateway.port}/{rest}{mark}{fragment}".encode("latin-1")
    return location


def switched(reply: h11.InformationalResponse, hidden: list[bytes]) -> h11.InformationalResponse:
    headers = _masked(_end_to_end(reply) + _upgrade_headers(reply), hidden)
    return h11.InformationalResponse(status_code=101, reason=mask(reply.reason, hidden), headers=headers)


def _with_host_and_keys(target: Target, method: bytes, headers: _Headers) -> h11.Request:
    """Build the request for the server. Keys are added in this last step, so that no earlier step handles them."""
    secrets, host = target.secrets, target.url.authority.encode()

    def secrets_for(field: bytes) -> Mapping[str, str]:
        """Return the keys that may be put into this field. Only fields for logins get any.

        A host may store, echo or pass on any other field, in a form that masking cannot find.
        """
        return secrets if target.gateway or is_login_field(field) or _KEY_FIELD.search(field) else {}

    path, mark, query = target.url.path.encode().partition(b"?")
    path += mark + b"&".join(
        _swap(pair, secrets_for(pair.partition(b"=")[0]), lambda key: quote_from_bytes(key, safe="").encode())
        for pair in query.split(b"&")
    )
    headers = [(b"Host", host), *((name, _swap_in_header(value, secrets_for(name))) for name, value in headers)]
    if proxy := target.plain_proxy:
        path = b"http://" + host + path
        headers += proxy.headers
    try:
        return h11.Request(method=method, target=path, headers=headers)
    except h11.LocalProtocolError:  # its text would quote the key
        reason = "its key cannot stand in a header; look for a stray space or newline"
        raise unreachable(target.url.to, reason) from None


def _masked(headers: _Headers, hidden: list[bytes]) -> _Headers:
    return [(mask(name, hidden), mask(value, hidden)) for name, value in headers]


def _inflated(target: Target, body: Body) -> Body:
    try:
        yield from inflate(body)
    except zlib.error:
        raise unreachable(target.url.to, "its compressed reply is damaged") from None


def _end_to_end(head: Message) -> _Headers:
    """Drop the hop-by-hop headers. Framing headers always stay: a body without them would be read as a request."""
    dropped = {*_HOP_BY_HOP, *header_words(head, b"connection")} - {b"content-length", b"transfer-encoding"}
    if header_words(head, b"transfer-encoding"):
        dropped.add(b"content-length")
    return [pair for pair in _without(head.headers.raw_items(), *dropped) if not pair[0].lower().startswith(b"proxy-")]


def _upgrade_headers(head: Message) -> _Headers:
    return [(b"Connection", b"Upgrade"), *((b"Upgrade", value) for value in header_values(head, b"upgrade"))]


def _without(headers: _Headers, *names: bytes) -> _Headers:
    unwanted = set(names)
    return [(name, value) for name, value in headers if name.lower() not in unwanted]


def _swap_in_header(value: bytes, secrets: Mapping[str, str]) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):  # it is not base64, so it is treated like any other value
            login = b64decode(encoded.strip(), validate=True)
            if (swapped := _swap(login, secrets, bytes)) != login:
                return scheme + b" " + b64encode(swapped)
    return _swap(value, secrets, bytes)


def _swap(text: bytes, secrets: Mapping[str, str], encode: Callable[[bytes], bytes]) -> bytes:
    """Replace each placeholder in the text with its real value, as `encode` spells it."""
    real = {
        spelling: encode(os.fsencode(value))
        for placeholder, value in secrets.items()
        for spelling in (placeholder.encode(), encode(placeholder.encode()))
        if spelling
    }
    if not real:
        return text
    longest_first = sorted(real, key=len, reverse=True)
    return re.sub(b"|".join(map(re.escape, longest_first)), lambda found: real[found[0]], text)
