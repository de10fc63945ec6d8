"""Reading traffic for the guard in bounded memory: holding a body back, decompressing it and decoding its parts."""

import binascii
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import msgspec

from sandboxrun.policy.hosts import Destination, is_internal, parse_authority
from sandboxrun.secrets.detectors import occurrences

WINDOW = 1 << 22
_IN_MEMORY = 1 << 21
_OVERLAP = 1 << 15  # longer than anything that is looked for
_CHUNK = 1 << 16
READABLE = (b"gzip", b"x-gzip", b"deflate")
_PIECE = 64 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BASE64 = bytes(
    97 if chr(byte).isascii() and (chr(byte).isalnum() or chr(byte) in "+/-_") else 32 for byte in range(256)
)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_RUN = b"a" * 24
_AUTHORITY = re.compile(rb"(?:\\?/){2}(?:[^\s/\\@\"']{0,200}@)?(\[[0-9A-Fa-f:.]+\](?::\d+)?|[\w.-]{1,253}(?::\d+)?)")
_METADATA = (b"169.254.169.254", b"metadata.google.internal")
_NUMERIC = re.compile(r"(?:(?:0x[0-9a-f]+|\d+)\.?){1,4}(?::\d+)?", re.IGNORECASE)
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")


class TooLarge(Exception):
    pass


def at_most(chunks: Iterable[bytes], limit: float) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > limit:
            raise TooLarge
        yield chunk


def windows(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Large pieces that overlap."""
    parts: list[bytes] = []
    size = 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) >= WINDOW:
            yield (window := b"".join(parts))
            parts, size = [window[-_OVERLAP:]], 0
    if size:
        yield b"".join(parts)


def as_far_as_it_inflates(chunks: Iterable[bytes]) -> Iterator[bytes]:
    with suppress(zlib.error):
        yield from inflate(chunks)


class Spool:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        try:
            for chunk in chunks:
                self._file.write(chunk)
        except BaseException:
            self._file.close()
            raise
        self.size = self._file.tell()

    def close(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK), b"")

    def drain(self) -> Iterator[bytes]:
        with self._file:
            yield from self


def inflate(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Raises zlib.error on a body that is damaged or cut short."""
    inflater = None
    for chunk in chunks:
        data = chunk
        while data:
            if inflater is None or inflater.eof:  # gzip allows one member after another
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            while not inflater.eof and (piece := inflater.decompress(data, _PIECE)):
                yield piece
                data = inflater.unconsumed_tail
            data = inflater.unused_data
    if inflater and not inflater.eof:
        raise zlib.error("cut short")


def decodings(data: bytes) -> Iterator[bytes]:
    """The data, then what its URL-encoded and base64 parts stand for."""
    yield data
    if b"%" in data or b"+" in data:
        words = [word for word in _words_around(data, b"%") if re.search(rb"%[0-9A-Fa-f]{2}", word)]
        if len(data) < 1 << 16 or b" " not in data:  # a form, where + is a space
            words += [word for word in data.split() if word.count(b"+") > 1 and b"%" not in word]
        if unquoted := b" ".join(words):
            yield unquote_to_bytes(unquoted.replace(b"+", b" "))
            data = b" ".join((data, unquote_to_bytes(unquoted)))
    if decoded := b"\n".join(_from_base64(data)):
        yield decoded


def _words_around(data: bytes, mark: bytes) -> Iterator[bytes]:
    end = 0
    while (at := data.find(mark, end)) >= 0:
        start = data.rfind(b" ", end, at) + 1 or end
        end = data.find(b" ", at) % (len(data) + 1)
        yield data[start:end]


def _from_base64(data: bytes) -> Iterator[bytes]:
    """Each long run, read from each of the four occurrences at which its encoding could have begun."""
    mask, end = data.translate(_BASE64) + b" ", 0
    runs: list[bytes] = []
    while (start := mask.find(_RUN, end)) >= 0:
        end = mask.find(b" ", start)
        is_wrapped = runs and data[start - 1 : start] == b"\n" and len(runs[-1]) % 4 == 0
        runs.append((runs.pop() if is_wrapped and len(runs[-1]) < 4096 else b"") + data[start:end])
    # Zero bits pad each run to a whole group, so that one call decodes them all.
    joined = b"".join(run + b"A" * (8 - len(run) % 4) for run in runs).translate(_FROM_URL_SAFE)
    for shift in range(4) if joined else ():
        yield binascii.a2b_base64(joined[shift:] + b"A" * shift)


def internal_address(data: bytes, is_listed: Callable[[Destination], bool]) -> str | None:
    """A URL that points inwards, at a place that the policy does not list."""
    seen = set()
    for at in (*occurrences(data, b"://"), *occurrences(data, b":\\/")):
        if (found := _AUTHORITY.match(data, at + 1)) and (authority := found[1].decode()) not in seen:
            seen.add(authority)
            try:
                host, port = parse_authority(authority)
            except ValueError:
                if _NUMERIC.fullmatch(authority):  # resolvers read 2130706433 and 0x7f.1 as addresses
                    return authority
                continue
            if is_internal(host) and not is_listed(Destination(host, port or 80)):
                return authority
    return next((name.decode() for name in _METADATA if name in data), None)


def tool_results(prompt: bytes) -> bytes:
    """The text that tools returned, in any agent's request to its model. All of it where that cannot be told."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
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
