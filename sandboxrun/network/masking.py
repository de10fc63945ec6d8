"""Replacing keys in replies with asterisks."""

from collections.abc import Iterable, Iterator

from sandboxrun.secrets.encodings import spellings

# Local servers take words such as "test" for a key; masking those would corrupt every reply.
_MIN_MASKED = 8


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


def _partial_match_start(data: bytes, spelling: bytes) -> int:
    """Return the offset of the longest tail of `data` that could grow into `spelling`."""
    start = max(len(data) - len(spelling) + 1, 0)
    while (start := data.find(spelling[:1], start)) >= 0:
        if spelling.startswith(data[start:]):
            return start
        start += 1
    return len(data)
