"""Rewriting requests and replies with no I/O: dropping hop and forwarding headers, and adding and masking keys."""

import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_from_bytes

import h11

from sandboxrun.network.bodies import inflate
from sandboxrun.network.destinations import denied, malformed, unreachable
from sandboxrun.network.targets import Target
from sandboxrun.secrets.encodings import spellings

Body = Iterator[bytes]
_Headers = list[tuple[bytes, bytes]]
_Head = h11.Request | h11.Response | h11.InformationalResponse

INFLATABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])  # one encoding alone: a stack of them is not undone
_HOP_BY_HOP = (b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings")
_FORWARDING = re.compile(
    rb"via|(x-)?forwarded.*|x-(original|remote)-.*|x-rewrite-url|x-host|(.*-)?(real|client|connecting|originating)-ip"
)
# Local servers take words such as "test" for a key; masking those would corrupt every reply.
_MIN_MASKED = 8


def outbound(target: Target, request: h11.Request) -> h11.Request:
    if header_words(request, b"content-length") and header_words(request, b"transfer-encoding"):
        raise malformed("it has both Content-Length and Transfer-Encoding")
    headers = [
        (name, value)
        for name, value in _without(_end_to_end(request), b"host", b"expect")
        if not _FORWARDING.fullmatch(name.lower().replace(b"_", b"-"))  # many servers read _ as -
    ]
    if _secrets_to_mask(target):
        if request.method.upper() in (b"TRACE", b"TRACK"):
            raise denied(target.url.to, "TRACE would echo a key")
        headers = [*_without(headers, b"accept-encoding"), (b"Accept-Encoding", b"identity")]
    elif target.permit.any_protocol and not target.url.tls and header_words(request, b"upgrade"):
        headers += _upgrade_headers(request)
    return _with_host_and_keys(target, request.method, headers)


def inbound(target: Target, reply: h11.Response, body: Body) -> tuple[h11.Response, Body]:
    if reply.status_code == 407 and target.plain_proxy:
        raise unreachable(target.url.to, f"the proxy at {target.plain_proxy.at} answered 407")
    headers = _end_to_end(reply)
    if hidden := _secrets_to_mask(target):
        if encodings := content_encodings(reply):
            if encodings not in INFLATABLE:
                raise unreachable(target.url.to, "its reply has an encoding that cannot be searched for keys")
            headers = _without(headers, b"content-encoding", b"content-length")
            body = _inflated(target, body)
        headers = [(mask(name, hidden), mask(value, hidden)) for name, value in headers]
        body = mask_stream(body, hidden)
    return h11.Response(status_code=reply.status_code, reason=mask(reply.reason, hidden), headers=headers), body


def switched(reply: h11.InformationalResponse) -> h11.InformationalResponse:
    return h11.InformationalResponse(
        status_code=101, reason=reply.reason, headers=_end_to_end(reply) + _upgrade_headers(reply)
    )


def header_values(head: _Head, *names: bytes) -> list[bytes]:
    return [value for name, value in head.headers if name in names]


def header_words(head: _Head, name: bytes) -> list[bytes]:
    """Return the words of a header that holds a comma-separated list, in lower case."""
    return b",".join(header_values(head, name)).lower().replace(b",", b" ").split()


def content_encodings(head: _Head) -> list[bytes]:
    return [each for each in header_words(head, b"content-encoding") if each != b"identity"]


def spellings_to_mask(secrets: Iterable[bytes]) -> list[bytes]:
    """List how a server might echo each secret, the longest spelling first."""
    found = {spelling for secret in secrets if len(secret) >= _MIN_MASKED for spelling in spellings(secret)}
    return sorted(found, key=len, reverse=True)


def mask(data: bytes, hidden: list[bytes]) -> bytes:
    """Replace each secret with as many asterisks, so that Content-Length stays true."""
    for spelling in hidden:
        data = data.replace(spelling, b"*" * len(spelling))
    return data


def mask_stream(chunks: Iterable[bytes], hidden: list[bytes]) -> Iterator[bytes]:
    """Mask each chunk and pass it on at once, except for any last bytes that could be the start of a secret."""
    held = b""
    for chunk in chunks:
        data = mask(held + chunk, hidden)
        cut = min((_partial_match_start(data, spelling) for spelling in hidden), default=len(data))
        held = data[cut:]
        if cut:
            yield data[:cut]
    if held:
        yield held


def _with_host_and_keys(target: Target, method: bytes, headers: _Headers) -> h11.Request:
    """Build the request for the server. Keys are added in this last step, so that no earlier step handles them."""
    secrets = target.route.secrets if target.route else {}
    host = target.url.authority.encode()
    path, mark, query = target.url.path.encode().partition(b"?")
    path += mark + _swap(query, secrets, lambda key: quote_from_bytes(key, safe="").encode())
    headers = [(b"Host", host), *((name, _swap_in_header(value, secrets)) for name, value in headers)]
    if proxy := target.plain_proxy:
        path = b"http://" + host + path
        headers += proxy.headers
    try:
        return h11.Request(method=method, target=path, headers=headers)
    except h11.LocalProtocolError:  # its text would quote the key
        reason = "its key cannot stand in a header; look for a stray space or newline"
        raise unreachable(target.url.to, reason) from None


def _secrets_to_mask(target: Target) -> list[bytes]:
    keys = map(os.fsencode, target.route.secrets.values() if target.route else ())
    return spellings_to_mask([*keys, *(target.plain_proxy.secrets if target.plain_proxy else ())])


def _inflated(target: Target, body: Body) -> Body:
    try:
        yield from inflate(body)
    except zlib.error:
        raise unreachable(target.url.to, "its compressed reply is damaged") from None


def _end_to_end(head: _Head) -> _Headers:
    """Drop the hop-by-hop headers. Framing headers always stay: a body without them would be read as a request."""
    dropped = {*_HOP_BY_HOP, *header_words(head, b"connection")} - {b"content-length", b"transfer-encoding"}
    if header_words(head, b"transfer-encoding"):
        dropped.add(b"content-length")
    return [pair for pair in _without(head.headers.raw_items(), *dropped) if not pair[0].lower().startswith(b"proxy-")]


def _upgrade_headers(head: _Head) -> _Headers:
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


def _partial_match_start(data: bytes, spelling: bytes) -> int:
    """Return the offset of the longest tail of `data` that could grow into `spelling`."""
    start = max(len(data) - len(spelling) + 1, 0)
    while (start := data.find(spelling[:1], start)) >= 0:
        if spelling.startswith(data[start:]):
            return start
        start += 1
    return len(data)
