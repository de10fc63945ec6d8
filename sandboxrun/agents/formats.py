"""Reading and writing agents' settings files, which are TOML, or JSON with perhaps comments and trailing commas."""

import json
import re
from typing import Any

from sandboxrun.policy.text import encoding_of

_STRING = r'("(?:[^"\\\n]|\\.)*")'


def text_of(data: bytes) -> str:
    return data.decode(encoding_of(data)).replace("\r\n", "\n")


def parse_settings(path: str, data: bytes) -> Any:
    """Return the file's content, or raise ValueError or RecursionError."""
    text = text_of(data)
    if path.endswith(".toml"):
        import tomllib

        return tomllib.loads(text)
    try:
        return json.loads(text)
    except ValueError:
        for extra in (r"//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)", r",(?=\s*[]}])"):
            text = re.sub(f"{_STRING}|{extra}", lambda found: found[1] or " ", text)
        return json.loads(text.strip() or "{}")


def dump_settings(path: str, settings: Any) -> bytes:
    if path.endswith(".toml"):
        import tomli_w

        return tomli_w.dumps(settings).encode(errors="replace")
    return json.dumps(settings, indent=2, default=str).encode()
