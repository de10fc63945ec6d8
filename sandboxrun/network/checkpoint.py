"""Rewriting each readable request and reply: hop and forwarding headers go, keys go in and come out. Pure."""

import os
import re
import zlib
from collections.abc import Iterator

import h11

from sandboxrun.network.compression import READABLE, inflate
from sandboxrun.network.keys import mask, mask_stream, spellings, swap_in_header, swap_in_query
from sandboxrun.network.refusal import denied, malformed, unreachable
from sandboxrun.network.targets import Target

Body = Iterator[bytes]
Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

_HOP = (b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings")
_FORWARDING = re.compile(
    rb"via|(x-)?forwarded.*|x-(original|remote)-.*|x-rewrite-url|x-host|(.*-)?(real|client|connecting|originating)-ip"
)


def outbound(target: Target, request: h11.Request, body: Body) -> tuple[h11.Request, Body]:
    if listed(request, b"content-length") and listed(request, b"transfer-encoding"):
        raise malformed("it has both Content-Length and Transfer-Encoding")
    headers = [
        (name, value)
        for name, value in _without(_end_to_end(request), b"host", b"expect")
        if not _FORWARDING.fullmatch(name.lower().replace(b"_", b"-"))  # many servers read _ as -
    ]
    if _hidden(target):
        if request.method.upper() in (b"TRACE", b"TRACK"):
            raise denied(target.url.to, "TRACE would echo a key")
        headers = [*_without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
    elif target.permit.any_protocol and not target.url.tls and listed(request, b"upgrade"):
        headers += _upgrade(request)
    return _addressed(target, request.method, headers), body


def inbound(target: Target, reply: h11.Response, body: Body) -> tuple[h11.Response, Body]:
    if reply.status_code == 407 and target.handed_to:
        raise unreachable(target.url.to, f"the proxy at {target.handed_to.at} answered 407")
    headers = _end_to_end(reply)
    if hidden := _hidden(target):
        if encodings := [each for each in listed(reply, b"content-encoding") if each != b"identity"]:
            if len(encodings) > 1 or encodings[0] not in READABLE:
                raise unreachable(target.url.to, "its reply has an encoding that cannot be searched for keys")
            headers, body = _without(headers, b"content-encoding", b"content-length"), _inflated(target, body)
        headers = [(mask(name, hidden), mask(value, hidden)) for name, value in headers]
        body = mask_stream(body, hidden)
    return h11.Response(status_code=reply.status_code, reason=mask(reply.reason, hidden), headers=headers), body


def switched(reply: h11.InformationalResponse) -> h11.InformationalResponse:
    return h11.InformationalResponse(status_code=101, reason=reply.reason, headers=_end_to_end(reply) + _upgrade(reply))


def _addressed(target: Target, method: bytes, headers: Headers) -> h11.Request:
    """Keys are added last, so that nothing before this handles them."""
    secrets = target.route.secrets if target.route else {}
    host, path = target.url.authority.encode(), swap_in_query(target.url.path.encode(), secrets)
    headers = [(b"Host", host), *((name, swap_in_header(value, secrets)) for name, value in headers)]
    if proxy := target.handed_to:
        path, headers = b"http://" + host + path, headers + proxy.headers
    try:
        return h11.Request(method=method, target=path, headers=headers)
    except h11.LocalProtocolError:  # its text would quote the key
        raise unreachable(
            target.url.to, "its key cannot stand in a header; look for a stray space or newline"
        ) from None


def _hidden(target: Target) -> list[bytes]:
    keys = map(os.fsencode, target.route.secrets.values() if target.route else ())
    return spellings([*keys, *(target.handed_to.secrets if target.handed_to else ())])


def _inflated(target: Target, body: Body) -> Body:
    try:
        yield from inflate(body)
    except zlib.error:
        raise unreachable(target.url.to, "its compressed reply is damaged") from None


def _end_to_end(head: Head) -> Headers:
    """Without what concerns one connection. The framing always stays: a body that lost it would read as a request."""
    dropped = {*_HOP, *listed(head, b"connection")} - {b"content-length", b"transfer-encoding"}
    if listed(head, b"transfer-encoding"):
        dropped.add(b"content-length")
    return [pair for pair in _without(head.headers.raw_items(), *dropped) if not pair[0].lower().startswith(b"proxy-")]


def _upgrade(head: Head) -> Headers:
    return [(b"Connection", b"Upgrade"), *((b"Upgrade", value) for name, value in head.headers if name == b"upgrade")]


def _without(headers: Headers, *names: bytes) -> Headers:
    unwanted = set(names)
    return [(name, value) for name, value in headers if name.lower() not in unwanted]


def listed(head: Head, wanted: bytes) -> list[bytes]:
    values = b",".join(value for name, value in head.headers if name == wanted)
    return values.lower().replace(b",", b" ").split()
