"""Rewriting each readable request and reply: hop and forwarding headers go, keys go in and come out. Pure."""

import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_from_bytes

import h11

from sandboxrun.network.bodies import READABLE, inflate
from sandboxrun.network.destinations import denied, malformed, unreachable
from sandboxrun.network.targets import Target
from sandboxrun.secrets.encodings import spellings

Body = Iterator[bytes]
Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

_HOP = (b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings")
_FORWARDING = re.compile(
    rb"via|(x-)?forwarded.*|x-(original|remote)-.*|x-rewrite-url|x-host|(.*-)?(real|client|connecting|originating)-ip"
)
# Local servers take words such as "test" for a key; masking those would corrupt every reply.
MIN_MASKED = 8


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
    return spellings_to_mask([*keys, *(target.handed_to.secrets if target.handed_to else ())])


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


def swap_in_header(value: bytes, secrets: Mapping[str, str]) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            login = b64decode(encoded.strip(), validate=True)
            if (swapped := _swap(login, secrets, bytes)) != login:
                return scheme + b" " + b64encode(swapped)
    return _swap(value, secrets, bytes)


def swap_in_query(target: bytes, secrets: Mapping[str, str]) -> bytes:
    path, mark, query = target.partition(b"?")
    return path + mark + _swap(query, secrets, _quoted)


def _swap(text: bytes, secrets: Mapping[str, str], spell: Callable[[bytes], bytes]) -> bytes:
    real = {
        spelling: spell(os.fsencode(value))
        for placeholder, value in secrets.items()
        for spelling in (placeholder.encode(), spell(placeholder.encode()))
        if spelling
    }
    if not real:
        return text
    longest_first = sorted(real, key=len, reverse=True)
    return re.sub(b"|".join(map(re.escape, longest_first)), lambda found: real[found[0]], text)


def _quoted(value: bytes) -> bytes:
    return quote_from_bytes(value, safe="").encode()


def spellings_to_mask(secrets: Iterable[bytes]) -> list[bytes]:
    """List how a server might echo each secret, the longest spelling first."""
    found = {spelling for secret in secrets if len(secret) >= MIN_MASKED for spelling in spellings(secret)}
    return sorted(found, key=len, reverse=True)


def mask(data: bytes, hidden: list[bytes]) -> bytes:
    """Asterisks of the same length, so that Content-Length stays true."""
    for spelling in hidden:
        data = data.replace(spelling, b"*" * len(spelling))
    return data


def mask_stream(chunks: Iterable[bytes], hidden: list[bytes]) -> Iterator[bytes]:
    """Pass each chunk on at once, but for a last few bytes that could be the start of a secret."""
    held = b""
    for chunk in chunks:
        data = mask(held + chunk, hidden)
        cut = min((_unfinished(data, spelling) for spelling in hidden), default=len(data))
        held = data[cut:]
        if cut:
            yield data[:cut]
    if held:
        yield held


def _unfinished(data: bytes, spelling: bytes) -> int:
    """Where the longest tail of `data` that could grow into `spelling` starts."""
    start = max(len(data) - len(spelling) + 1, 0)
    while (start := data.find(spelling[:1], start)) >= 0:
        if spelling.startswith(data[start:]):
            return start
        start += 1
    return len(data)
