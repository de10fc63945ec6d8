"""Reading the headers of a request or a reply."""

import re

import h11

type Message = h11.Request | h11.Response | h11.InformationalResponse


def header_values(head: Message, *names: bytes) -> list[bytes]:
    return [value for name, value in head.headers if name in names]


def header_words(head: Message, name: bytes) -> list[bytes]:
    """Return the words of a header that holds a comma-separated list, in lower case."""
    return b",".join(header_values(head, name)).lower().replace(b",", b" ").split()


def content_encodings(head: Message) -> list[bytes]:
    return [each for each in header_words(head, b"content-encoding") if each != b"identity"]


def content_length(head: Message) -> int:
    """Return the length that a message states for its body, or 0 if it states none."""
    return int(next(iter(header_words(head, b"content-length")), 0))


def has_body(request: h11.Request) -> bool:
    return bool(content_length(request) or header_words(request, b"transfer-encoding"))


def is_websocket(head: Message) -> bool:
    return header_words(head, b"upgrade") == [b"websocket"]


def is_login_field(name: bytes) -> bool:
    """Tell whether a header or a query field is named like one with which a client logs in."""
    return re.search(rb"(?i)auth|token|key|cookie", name) is not None
