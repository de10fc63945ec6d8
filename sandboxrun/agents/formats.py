"""Reading and writing agents' settings files, which are TOML, or JSON with perhaps comments and trailing commas."""

import json
from typing import Any
lazy import tomllib

lazy import tomli_w

from sandboxrun.policy.text import encoding_of, plain_json


def text_of(data: bytes) -> str:
    return data.decode(encoding_of(data)).replace("\r\n", "\n")


def parse_settings(path: str, data: bytes) -> Any:
    """Return the file's content, or raise ValueError or RecursionError."""
    text = text_of(data)
    if path.endswith(".toml"):
        return tomllib.loads(text)
    try:
        return json.loads(text)
    except ValueError:
        return json.loads(plain_json(text).strip() or "{}")


def dump_settings(path: str, settings: Any) -> bytes:
    if path.endswith(".toml"):
        return tomli_w.dumps(settings).encode(errors="replace")
    return json.dumps(settings, indent=2, default=str).encode()


def merged(present: Any, wanted: Any, joins_lists: bool = False) -> Any:
    """Put the wanted settings on top of those that are present, table by table."""
    if joins_lists and isinstance(present, list) and isinstance(wanted, list):
        return [*wanted, *(item for item in present if item not in wanted)]
    if not (isinstance(present, dict) and isinstance(wanted, dict)):
        return wanted
    return present | {key: merged(present.get(key), value, joins_lists) for key, value in wanted.items()}
