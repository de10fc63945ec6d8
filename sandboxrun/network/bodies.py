"""Decompressing and decoding HTTP bodies in bounded memory, so that the guard can search them."""

import binascii
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO
from urllib.parse import unquote_to_bytes

import msgspec

from sandboxrun.network.destinations import Refusal
from sandboxrun.policy.hosts import Destination, is_internal, parse_authority
from sandboxrun.secrets.detectors import occurrences
from sandboxrun.secrets.encodings import ALPHANUMERIC, byte_classes

_WINDOW = 1 << 22
_OVERLAP = 1 << 15  # longer than anything that is looked for
_CHUNK = 1 << 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BASE64 = byte_classes(ALPHANUMERIC + b"+/-_")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SHORTEST_RUN = b"a" * 24
_AUTHORITY = re.compile(rb"(?:\\?/){2}(?:[^\s/\\@\"']{0,200}@)?(\[[0-9A-Fa-f:.]+\](?::\d+)?|[\w.-]{1,253}(?::\d+)?)")
_METADATA = (b"169.254.169.254", b"metadata.google.internal")
_NUMERIC = re.compile(r"(?:(?:0x[0-9a-f]+|\d+)\.?){1,4}(?::\d+)?", re.IGNORECASE)
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")


class TooLarge(Exception):
    """A body is larger than its limit."""


def at_most(chunks: Iterable[bytes], limit: float) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > limit:
            raise TooLarge
        yield chunk


def read_whole(chunks: Iterable[bytes], limit: int, to: Destination) -> bytes:
    try:
        return b"".join(at_most(chunks, limit))
    except TooLarge:
        raise Refusal(413, f"refused a request to {to}: its body is over {limit >> 20} MiB") from None


def windows(chunks: Iterable[bytes], least: int = _WINDOW) -> Iterator[bytes]:
    """Join the chunks into large pieces that overlap, so that no match is lost at a boundary."""
    parts: list[bytes] = []
    size = 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size >= least:
            yield (window := b"".join(parts))
            parts, size = [window[-_OVERLAP:]], 0
    if size:
        yield b"".join(parts)


def read_from_start(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK):
        yield chunk


def read_and_close(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from read_from_start(file)


def inflate(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress gzip or zlib data. This raises zlib.error if the data is damaged or cut short."""
    inflater = None
    for chunk in chunks:
        data = chunk
        while data:
            if inflater is None or inflater.eof:  # gzip allows one member after another
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            while not inflater.eof and (piece := inflater.decompress(data, _CHUNK)):
                yield piece
                data = inflater.unconsumed_tail
            data = inflater.unused_data
    if inflater and not inflater.eof:
        raise zlib.error("cut short")


def inflate_leniently(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress as much of the data as possible, and stop at the first error."""
    with suppress(zlib.error):  # most bodies are not compressed at all
        yield from inflate(chunks)


def decodings(data: bytes) -> Iterator[bytes]:
    """Yield the data, and then the decoded form of its URL-encoded and base64 parts."""
    yield data
    if b"%" in data or b"+" in data:
        words = [word for word in _words_with_percent(data) if re.search(rb"%[0-9A-Fa-f]{2}", word)]
        if len(data) < 1 << 16 or b" " not in data:  # a form, where + is a space
            words += [word for word in data.split() if word.count(b"+") > 1 and b"%" not in word]
        if unquoted := b" ".join(words):
            yield unquote_to_bytes(unquoted.replace(b"+", b" "))
            data = b" ".join((data, unquote_to_bytes(unquoted)))
    if decoded := b"\n".join(_from_base64(data)):
        yield decoded


def internal_address(data: bytes, is_listed: Callable[[Destination], bool]) -> str | None:
    """Return an internal address that a URL in the data points to, unless the policy lists it."""
    seen = set()
    for at in (*occurrences(data, b"://"), *occurrences(data, b":\\/")):
        default_port = 443 if data[max(at - 5, 0) : at].lower().endswith((b"https", b"wss")) else 80
        if (found := _AUTHORITY.match(data, at + 1)) and (found[1], default_port) not in seen:
            seen.add((found[1], default_port))
            authority = found[1].decode()
            try:
                host, port = parse_authority(authority)
            except ValueError:
                if _NUMERIC.fullmatch(authority):  # resolvers read 2130706433 and 0x7f.1 as addresses
                    return authority
                continue
            if is_internal(host) and not is_listed(Destination(host, port or default_port)):
                return authority
    return next((name.decode() for name in _METADATA if name in data), None)


def tool_results(prompt: bytes) -> bytes:
    """Return the text that tools returned in a request to a model, or the whole request if it cannot be parsed."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):  # not JSON, or only a part of it
        pending, texts = [(msgspec.json.decode(prompt), False)], []
        for value, is_result in pending:
            if isinstance(value, dict):
                within = is_result or value.get("type") in _RESULT_TYPES or value.get("role") == "tool"
                pending += [(item, within or key == "functionResponse") for key, item in value.items()]
            elif isinstance(value, list):
                pending += [(item, is_result) for item in value]
            elif is_result and isinstance(value, str):
                texts.append(value)
        return "\n".join(texts).encode()
    return prompt


def _words_with_percent(data: bytes) -> Iterator[bytes]:
    end = 0
    while (at := data.find(b"%", end)) >= 0:
        start = data.rfind(b" ", end, at) + 1 or end
        end = data.find(b" ", at) % (len(data) + 1)  # -1 becomes the end of the data
        yield data[start:end]


def _from_base64(data: bytes) -> Iterator[bytes]:
    """Decode each long run of base64 characters, from each of the four offsets at which its encoding could begin."""
    mask, end = data.translate(_BASE64) + b" ", 0
    runs: list[bytes] = []
    while (start := mask.find(_SHORTEST_RUN, end)) >= 0:
        end = mask.find(b" ", start)
        is_wrapped = runs and data[start - 1 : start] == b"\n" and len(runs[-1]) % 4 == 0
        runs.append((runs.pop() if is_wrapped and len(runs[-1]) < 4096 else b"") + data[start:end])
    # Zero bits pad each run to a whole group, so that one call decodes them all.
    joined = b"".join(run + b"A" * (8 - len(run) % 4) for run in runs).translate(_FROM_URL_SAFE)
    for shift in range(4) if joined else ():
        yield binascii.a2b_base64(joined[shift:] + b"A" * shift)
