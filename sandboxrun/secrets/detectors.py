"""Finding secrets in bytes: values that are known, and the shapes of well-known keys.

`re` is slow to compile and to search, so a pattern is used only after `bytes.find` has found its literal.
"""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from sandboxrun.secrets.encodings import ALPHANUMERIC, BASE64_LINES, byte_classes, decoded_stretches, spellings

_LONG_WORD = b"a" * 20  # as it looks after `translate(_WORDS)`
_WORDS = byte_classes(ALPHANUMERIC + b"_-+/")

# Each key's description, its prefixes, and a pattern for the rest. Every key starts a long word: see `_long_words`.
_SHAPES = (
    ("an AWS access key", (b"AKIA", b"ASIA"), rb"[A-Z2-7]{16}(?![A-Za-z0-9+])"),
    ("a GitHub token", (b"ghp_", b"gho_", b"ghu_", b"ghs_", b"ghr_"), rb"[A-Za-z0-9]{36,255}"),
    ("a GitHub token", (b"github_pat_",), rb"\w{60,255}"),
    ("a GitLab token", (b"glpat-",), rb"[\w-]{20,255}"),
    ("an Anthropic key", (b"sk-ant-",), rb"[a-z]{3,5}\d\d-[\w-]{32,255}"),
    ("an OpenAI key", (b"sk-proj-", b"sk-svcacct-", b"sk-admin-"), rb"[\w-]{40,255}"),
    ("an OpenAI key", (b"sk-",), rb"[A-Za-z0-9]{48}(?![\w-])"),
    ("an OpenRouter key", (b"sk-or-v1-",), rb"[0-9a-f]{64}"),
    ("a Google API key", (b"AIza",), rb"[\w-]{35}(?![\w+-])"),
    ("a Google client secret", (b"GOCSPX-",), rb"[\w-]{28}"),
    ("a Slack token", (b"xox",), rb"[abprs]-\d{8,14}-[A-Za-z0-9-]{20,255}"),
    ("a Stripe key", (b"sk_live_", b"rk_live_"), rb"[A-Za-z0-9]{24,255}"),
    ("an npm token", (b"npm_",), rb"[A-Za-z0-9]{36}(?!\w)"),
    ("a PyPI token", (b"pypi-AgE",), rb"[\w-]{50,1000}"),
    ("a Hugging Face token", (b"hf_",), rb"[A-Za-z]{34}(?!\w)"),
    ("a Matrix token", (b"syt_",), rb"[A-Za-z0-9]{2,255}_[A-Za-z]{20}_[A-Za-z0-9]{6}"),
)
_PRIVATE_KEY = (
    rb"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:(?!-----)[\s\S]){0,200}?"
    rb"[A-Za-z0-9+/]{40}(?:[\w+/=\s\\\"',#*>]{0,12000}-----END [A-Z0-9 ]{0,40}-----|[A-Za-z0-9+/=\r\n\\]{0,12000})"
)
_SAMPLE_MARKS = (b"example", b"placeholder", b"xxxxxx", b"000000000", b"redacted", b"your_", b"your-")


class Secret(Struct, frozen=True):
    value: bytes
    name: str  # such as "TOKEN in .env"
    is_certain: bool = False  # it is a secret even where a visible file holds it


class Hit(Struct, frozen=True, gc=False):
    start: int
    end: int
    what: str  # a description that is safe to show, never the matched text
    secret: Secret | None = None


class KnownSecrets:
    """A set of secret values, which are found both as they are and in the usual encodings."""

    def __init__(self, secrets: Iterable[Secret] = ()) -> None:
        self._spellings: dict[bytes, Secret] = {}
        for secret in sorted(secrets, key=lambda secret: not secret.is_certain):
            for spelling in spellings(secret.value):
                self._spellings.setdefault(spelling, secret)

    def find(self, data: bytes) -> list[Hit]:
        if not self._spellings:
            return []
        hits = list(self._find_plain(data))
        for start, end, decoded in decoded_stretches(data):
            hits += [Hit(start, end, hit.what, hit.secret) for hit in self._find_plain(decoded)]
        return hits

    def _find_plain(self, data: bytes) -> Iterator[Hit]:
        for spelling, secret in self._spellings.items():
            for start in occurrences(data, spelling):
                yield Hit(start, start + len(spelling), f"the value of {secret.name}", secret)


def find_shapes(data: bytes) -> list[Hit]:
    hits = []
    words = _long_words(data)
    for what, starts, rest in _SHAPES if words else ():
        for start in starts:
            if b" " + start in words or (start in words and _follows_escape(words, start)):
                found = re.finditer(start + rest, data)
                hits += [Hit(*m.span(), what) for m in found if _starts_word(data, m.start()) and not _is_sample(m[0])]
    if words and b"PRIVATE KEY" in data:
        hits += [Hit(*match.span(), "a private key") for match in re.finditer(_PRIVATE_KEY, data)]
    return hits


def occurrences(data: bytes, literal: bytes) -> Iterator[int]:
    start = data.find(literal)
    while start >= 0:
        yield start
        start = data.find(literal, start + len(literal))


def _long_words(data: bytes) -> bytes:
    """Return the long words, each after a space. They are a few percent of source code, so searching them is cheap."""
    mask = data.translate(_WORDS) + b" "
    words, end = [b""], 0
    while (start := mask.find(_LONG_WORD, end)) >= 0:
        end = mask.find(32, start)
        words.append(data[start:end])
    return b" ".join(words)


def _follows_escape(words: bytes, start: bytes) -> bool:
    """Tell whether the prefix may come after a separator or an escape, which count as part of a long word."""
    return any(
        not words[at - 1 : at].isalnum() or b" " in words[max(at - 3, 0) : at] for at in occurrences(words, start)
    )


def _starts_word(data: bytes, at: int) -> bool:
    before = data[max(at - 3, 0) : at]
    if not before[-1:].isalnum():
        # In the midst of base64, any four letters turn up by chance.
        return before[-1:] not in (b"+", b"/") or data[max(at - 40, 0) : at].translate(BASE64_LINES) != b"a" * 40
    return before.endswith((b"\\n", b"\\t", b"\\r")) or (len(before) == 3 and before.startswith(b"%"))


def _is_sample(key: bytes) -> bool:
    return len(set(key[-16:])) < 6 or any(mark in key.lower() for mark in _SAMPLE_MARKS)
