"""A body held back so that it can be read before it goes on, in bounded memory."""

import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandboxrun.network.compression import inflate

WINDOW = 1 << 22
_IN_MEMORY = 1 << 21
_OVERLAP = 1 << 15  # longer than anything that is looked for
_CHUNK = 1 << 16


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
