"""Telling whether a setting, a command line or a script of the user's holds a secret.

A false alarm costs one setting and a miss leaks a key, so this is stricter than the scan of what lands.
"""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from sandboxrun.secrets.credentials import credentials_in_file
from sandboxrun.secrets.detectors import KnownSecrets, Secret, find_shapes
from sandboxrun.secrets.variables import credentials_in, is_secret_variable, looks_random

URL = r"""\b[a-z][a-z0-9+]{0,20}://[^\s"'<>\\]+"""
SCRIPT_ENDINGS = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php")
_REFERENCE = r"\$\{[\w:]+\}|\$[A-Za-z_]\w*|\$\(.*|\{env:\w+\}"
_SECRET_NAME = (
    r"(?i:passw(?:or)?d|passphrase|secret|token|api_?key|authorization|cookie|credentials?"
    r"|_(?:key|pat|pw|pwd|pass|auth|creds))$|^(?:KEY|PAT|PW|PASS|AUTH)$"
)
_CHOICES = ("", "bearer", "basic", "true", "false", "none", "oauth", "allow", "deny", "ask")
_UUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_LOGIN = r"""(?i:\b(?:bearer|basic) +[\w+/=.~-]{6,})|(?:^|\s)(?:-u|--user)[ =]*["']?[\w.@-]+:[^\s$*)]"""


class Screen:
    def __init__(self, known: KnownSecrets, documents: Iterable[Any]) -> None:
        """The credentials that the user's settings hold under a telling name are found under any other name too."""
        values = (part for pair in named_texts(list(documents)) for part in credentials_in(*pair, any_name=False))
        self._known = known, KnownSecrets(Secret(_bytes(value), "a setting") for value in values)

    def in_setting(self, value: Any, name: str = "") -> bool:
        return any(_is_named_secret(key, text) or self._in_line(text) for key, text in named_texts(value, name))

    def in_file(self, path: str, data: bytes) -> bool:
        if self._is_recognised(data):
            return True
        if b"\0" in data:
            return False
        text = data.decode(errors="replace")
        values = credentials_in_file("source.py" if path.endswith(SCRIPT_ENDINGS) else path, data)
        quoted = re.findall(r"""["']([\w+/=-]{16,})["']""", text) if path.endswith(SCRIPT_ENDINGS) else ()
        is_shell = text.startswith("#!") or path.endswith("sh")
        return (
            any(not value.startswith(("$", "`")) for value in values)
            or any(map(_is_opaque, quoted))
            or any(map(_in_url, re.findall(URL, text)))
            or (is_shell and not path.endswith(SCRIPT_ENDINGS) and _in_words(re.sub(r"(?m)^\s*#.*", "", text)))
        )

    def _in_line(self, text: str) -> bool:
        return self._is_recognised(_bytes(text)) or _in_words(text) or any(map(_in_url, re.findall(URL, text)))

    def _is_recognised(self, data: bytes) -> bool:
        return bool(find_shapes(data)) or any(known.find(data) for known in self._known)


def named_texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text with the key that it stands under, each key, and each list of words as one line."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield "", key
            yield from named_texts(item, key)
    elif isinstance(value, list):
        if any(isinstance(item, str) and item.startswith("-") for item in value):
            yield "", " ".join(map(str, value))
        for item in value:
            yield from named_texts(item, name)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield name, str(value)


def _is_named_secret(name: str, value: str) -> bool:
    name, literal = name.replace("-", "_"), re.sub(_REFERENCE, "", value).strip()
    if not name.replace(".", "_").isidentifier() or literal.lower() in _CHOICES:
        return False  # a name such as `gh auth token` is the pattern of a rule
    if re.search(_SECRET_NAME, name) and any(map(str.isalnum, literal)):
        return True
    return is_secret_variable(name) and name != "key" and any(credentials_in(name, literal, any_name=True))


def _in_words(text: str) -> bool:
    """Look for `--token VALUE`, `NAME=VALUE`, `Header: VALUE`, a login, and a word that looks like a key."""
    words = re.findall(r"""[^\s"';&|]+""", text)
    options = ((flag, word) for flag, word in pairwise(words) if re.fullmatch(r"-[\w-]+|[\w-]+:", flag))
    pairs = [*options, *re.findall(r"""(?<![\w-])([\w-]{1,80})=["']?([^\s"';&|]+)""", text)]
    return (
        any(_is_named_secret(name.rstrip(":").replace("-", "_"), value) for name, value in pairs if value[0] != "-")
        or any(_is_opaque(word) for word in words if not os.path.exists(word) and "://" not in word)
        or bool(re.search(_LOGIN, text))
    )


def _in_url(url: str) -> bool:
    authority, _, rest = re.sub(_REFERENCE, "", url).partition("://")[2].partition("/")
    user, _, password = authority.rpartition("@")[0].partition(":")
    query = re.findall(r"[?&#]([\w-]+)=([^&#]+)", url)
    is_named = any(_is_named_secret(f"_{name}", value) for name, value in query)
    return bool(password) or is_named or any(map(_is_opaque, (user, *rest.split("/"))))


def _is_opaque(word: str) -> bool:
    is_long = any(not (part.isalpha() or part.isdigit()) for part in re.findall(r"[A-Za-z0-9]{24,}", word))
    return is_long or looks_random(word) or bool(re.search(_UUID, word))


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
