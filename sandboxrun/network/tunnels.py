"""Telling the protocol of a tunnel, and the server name of its TLS, from its first bytes."""

import re
from typing import Literal

from msgspec import Struct

from sandboxrun.policy.hosts import parse_host

MAX_START_BYTES = 64 * 1024
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = b"\x16", b"\x01", b"\0\0", b"\0"


class TunnelStart(Struct, frozen=True):
    protocol: Literal["tls", "http", "other"]
    server_name: str | None = None


def read_tunnel_start(data: bytes) -> TunnelStart | None:
    """Identify the protocol, or return None if that takes more bytes. A doubtful TLS server name raises ValueError."""
    if data.startswith(_HANDSHAKE + b"\x03"):
        hello = _client_hello(data)
        if hello is None and len(data) > MAX_START_BYTES:
            raise ValueError("its hello is too long")
        return None if hello is None else TunnelStart("tls", _server_name(hello))
    if re.match(rb"[\r\n]*[!-~]+ +[!-~]+ +HTTP/1\.", data):
        return TunnelStart("http")
    could_be_http = re.fullmatch(rb"[A-Z-]*( [!-~]*( [HTP/1]*)?)?", data)
    if (could_be_http or data == _HANDSHAKE) and len(data) <= MAX_START_BYTES:
        return None
    return TunnelStart("other")


def _client_hello(data: bytes) -> bytes | None:
    """Return the first handshake message, which may span any number of records, or None if it is incomplete."""
    message, start = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if len(data) < end:
            return None
        if not data.startswith(_HANDSHAKE, start):
            raise ValueError("its hello is cut short")
        message += data[start + 5 : end]
        start = end
    hello, rest = _split_field(bytes(message[1:]), 3)
    if rest or not message.startswith(_CLIENT_HELLO):
        raise ValueError("it does not start with one hello")
    return hello


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression methods
        _, rest = _split_field(rest, width)
    extensions, rest = _split_field(rest or b"\0\0", 2)
    lists = []
    while extensions:
        kind = extensions[:2]
        value, extensions = _split_field(extensions[2:], 2)
        if kind == _SERVER_NAME:
            lists.append(value)
    if not (lists or rest):
        return None
    if rest or len(lists) > 1:
        raise ValueError("its server name is ambiguous")
    names, after_list = _split_field(lists[0], 2)
    name, after_name = _split_field(names[1:], 2)
    if after_list or after_name or not names.startswith(_HOST_NAME):
        raise ValueError("its server name is ambiguous")
    text = name.decode("latin-1")
    try:
        return parse_host(f"[{text}]" if ":" in text else text)
    except ValueError:
        raise ValueError("its server name is not a host name") from None


def _split_field(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field whose first `width` bytes give its length. Return its value and the rest of the data."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("its hello is cut short")
    return data[width:end], data[end:]
