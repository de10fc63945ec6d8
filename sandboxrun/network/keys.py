"""Putting real keys into a request, and taking them out of a reply."""

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_from_bytes

# Local servers take words such as "test" for a key; masking those would corrupt every reply.
MIN_MASKED = 8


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


def spellings(secrets: Iterable[bytes]) -> list[bytes]:
    """How a server might echo each secret: as it is, in a URL, in JSON, or anywhere within base64."""
    found = set()
    for secret in secrets:
        if len(secret) >= MIN_MASKED:
            in_json = json.dumps(os.fsdecode(secret))[1:-1].encode()
            found |= {secret, _quoted(secret), in_json, in_json.replace(b"/", rb"\/")}
            for shift in range(3):  # keep the characters that depend on the secret alone
                found.add(b64encode(bytes(shift) + secret)[(shift * 8 + 5) // 6 : (shift + len(secret)) * 8 // 6])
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
