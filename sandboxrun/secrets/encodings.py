"""The one list of the ways in which a secret may be spelled. The scan, the guard and the gateway all use it."""

import binascii
import os
import re
from collections.abc import Iterator
lazy import json
lazy from urllib.parse import quote, quote_plus, unquote_to_bytes

ALPHANUMERIC = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_SHORTEST_IN_BASE64 = 8
_WRAPPED_LINE = b"a" * 60


def spellings(value: bytes) -> set[bytes]:
    """Return the value as it is, in a URL and in JSON, and each of those as a part of some base64."""
    texts = {value}
    if value.translate(None, ALPHANUMERIC + b"_.-~"):  # most keys need no escaping, which saves these imports
        texts.update(text.encode() for text in (quote(value), quote(value, safe=""), quote_plus(value)))
        for is_ascii in (True, False):
            in_json = os.fsencode(json.dumps(os.fsdecode(value), ensure_ascii=is_ascii)[1:-1])
            texts.update((in_json, in_json.replace(b"/", rb"\/")))
    return texts.union(*(_in_base64(text) for text in texts if len(value) >= _SHORTEST_IN_BASE64))


def decoded_stretches(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Decode what no list of spellings can cover: base64 that is broken into lines, and any use of percent signs.

    Each stretch comes with its start and its end in the data.
    """
    mask, end = data.translate(BASE64_LINES) + b" ", 0
    while (start := mask.find(_WRAPPED_LINE, end)) >= 0:
        end = mask.find(b" ", start)
        if mask.find(b"\n", start, end) >= 0:
            yield start, end, data[start:end].translate(None, b"\r\n")
    mask, end = b"", 0
    for escape in re.finditer(rb"%[0-9A-Fa-f]{2}", data) if b"%" in data else ():
        if escape.start() >= end:
            mask = mask or data.translate(_URL_WORDS) + b" "
            start, end = mask.rfind(b" ", 0, escape.start()) + 1, mask.find(b" ", escape.start())
            word = data[start:end]
            yield from ((start, end, unquote_to_bytes(text)) for text in {word, word.replace(b"+", b" ")})


def byte_classes(kept: bytes, others: bytes = b"") -> bytes:
    """Build a table for `translate` that turns `kept` into "a", leaves `others`, and turns the rest into spaces."""
    return bytes(ord("a") if byte in kept else byte if byte in others else ord(" ") for byte in range(256))


def _in_base64(text: bytes) -> Iterator[bytes]:
    """Yield only the characters that do not depend on what stands before and after the text."""
    for offset, skipped in enumerate((0, 2, 3)):
        encoded = binascii.b2a_base64(bytes(offset) + text)[skipped : (offset + len(text)) * 4 // 3]
        yield from (encoded, encoded.translate(_URL_SAFE))


# These tables come last because `byte_classes` builds them.
BASE64_LINES = byte_classes(ALPHANUMERIC + b"+/=\r", b"\n")
_URL_WORDS = byte_classes(bytes(range(ord("!"), ord("~") + 1)).replace(b'"', b""))
