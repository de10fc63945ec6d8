"""Replacing secrets in text and in the values that hold text."""

from collections.abc import Iterable
from typing import Any, cast

from msgspec import Struct, json
from msgspec.structs import replace

from sandboxrun.secrets.detectors import Hit, KnownSecrets, find_shapes

# We fill these fields ourselves, and programs rely on their exact values.
_OUR_OWN_FIELDS = frozenset({"run", "repo", "outcome", "op", "kind", "rule", "action"})


def redact[T](known: KnownSecrets, value: T) -> T:
    """Return a copy of a text, a Struct or a collection, with `[redacted]` for each known value and each key shape."""
    return cast("T", _redact(known, value))


def _redact(known: KnownSecrets, value: Any) -> Any:
    if isinstance(value, str):
        data = value.encode(errors="surrogateescape")
        hits = known.find(data) + find_shapes(data)
        return _replace_hits(data, hits).decode(errors="surrogateescape") if hits else value
    if not value or _is_clean(known, value):
        return value
    if isinstance(value, Struct):
        fields = (field for field in value.__struct_fields__ if field not in _OUR_OWN_FIELDS)
        return replace(value, **{field: _redact(known, getattr(value, field)) for field in fields})
    if isinstance(value, dict):
        return {_redact(known, key): _redact(known, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        if half := len(value) // 2:  # halving passes over the clean parts of a long list in bulk
            return _redact(known, value[:half]) + _redact(known, value[half:])
        return type(value)([_redact(known, value[0])])
    return value


def _is_clean(known: KnownSecrets, value: object) -> bool:
    """Tell whether the value holds no secret, by searching all its texts at once."""
    try:
        data = json.encode(value)
    except UnicodeEncodeError:  # a name that is not UTF-8, so each text must be searched by itself
        return False
    views = (data, data.replace(b"\\n", b"\n").replace(b"\\r", b"\r")) if b"\\" in data else (data,)
    return not any(known.find(view) or find_shapes(view) for view in views)


def _replace_hits(data: bytes, hits: Iterable[Hit]) -> bytes:
    parts, done = [], 0
    for hit in sorted(hits, key=lambda hit: hit.start):
        if hit.start >= done:
            parts += [data[done : hit.start], b"[redacted]"]
        done = max(done, hit.end)
    return b"".join((*parts, data[done:]))
