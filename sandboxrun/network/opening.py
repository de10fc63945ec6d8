"""What a tunnel carries, judged from the first bytes that the command sends into it."""

import re
from typing import Literal

from msgspec import Struct

from sandboxrun.policy.hosts import parse_host

MAX_OPENING = 64 * 1024

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = b"\x16", b"\x01", b"\0\0", b"\0"


class Opening(Struct, frozen=True):
    protocol: Literal["tls", "http", "other"]
    server_name: str | None = None


def read_opening(data: bytes) -> Opening | None:
    """None while more bytes could still decide. Raises ValueError for TLS whose server name is in doubt."""
    if data.startswith(_HANDSHAKE + b"\x03"):
        hello = _client_hello(data)
        if hello is None and len(data) > MAX_OPENING:
            raise ValueError("its hello is too long")
        return None if hello is None else Opening("tls", _server_name(hello))
    if re.match(rb"[\r\n]*[!-~]+ +[!-~]+ +HTTP/1\.", data):
        return Opening("http")
    could_be_http = re.fullmatch(rb"[A-Z-]*( [!-~]*( [HTP/1]*)?)?", data)
    return None if (could_be_http or data == _HANDSHAKE) and len(data) <= MAX_OPENING else Opening("other")


def _client_hello(data: bytes) -> bytes | None:
    """The first handshake message, which may be spread over any number of records."""
    message, start = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if len(data) < end:
            return None
        if not data.startswith(_HANDSHAKE, start):
            raise ValueError("its hello is cut short")
        message += data[start + 5 : end]
        start = end
    hello, rest = _take(bytes(message[1:]), 3)
    if rest or not message.startswith(_CLIENT_HELLO):
        raise ValueError("it does not start with one hello")
    return hello


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression methods
        _, rest = _take(rest, width)
    extensions, rest = _take(rest or b"\0\0", 2)
    lists = []
    while extensions:
        kind = extensions[:2]
        value, extensions = _take(extensions[2:], 2)
        if kind == _SERVER_NAME:
            lists.append(value)
    if not (lists or rest):
        return None
    if rest or len(lists) > 1:
        raise ValueError("its server name is ambiguous")
    names, after_list = _take(lists[0], 2)
    name, after_name = _take(names[1:], 2)
    if after_list or after_name or not names.startswith(_HOST_NAME):
        raise ValueError("its server name is ambiguous")
    text = name.decode("latin-1")
    try:
        return parse_host(f"[{text}]" if ":" in text else text)
    except ValueError:
        raise ValueError("its server name is not a host name") from None


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that starts with its own length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("its hello is cut short")
    return data[width:end], data[end:]
