"""Reading a compressed body as it arrives, in bounded memory."""

import zlib
from collections.abc import Iterable, Iterator

READABLE = (b"gzip", b"x-gzip", b"deflate")
_PIECE = 64 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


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
