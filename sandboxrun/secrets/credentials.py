"""Finding the credentials in a file of any format, and replacing them by placeholders."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from sandboxrun.fs.host import head
from sandboxrun.fs.paths import name_of
from sandboxrun.policy.text import encoding_of
from sandboxrun.secrets.detectors import Hit, Secret, find_shapes, occurrences
from sandboxrun.secrets.variables import could_be_secret, credentials_in, env_entries, looks_random

PLACEHOLDER = "sandboxrun-masked-"  # a number follows
SOURCE_ENDINGS = (".py", ".rb", ".exs", ".tf", ".php")
_MAX_BYTES = 1 << 20
_MAX_VALUES = 200  # of one file
_NAME = r"(?<![\w.-])([\w.-]{1,80})"
# Each finds a name and a value: in quotes, bare to the end of the line, bare within a line, and as arguments or XML.
_PAIRS = (
    _NAME + r"""["']?[ \t]*[=:][ \t]*(?:"((?:[^"\\\n]|\\.)*)"|'([^'\n]*)')""",
    r"""(?m)^[ \t-]*(?:\S*:)??([\w.-]{1,80})[ \t]*(?:=|: )[ \t]*([^\s"'{\[|>&*<][^\r\n]*?)(?:[ \t]+#.*)?[ \t\r]*$""",
    _NAME + r"""(?:=|: (?:Bearer|Basic) )([^\s"'\\;,&()]+)""",
    r'"--([\w-]{1,80})"\s*,\s*"([^"\n]*)"|key="([\w.-]{1,80})"\s+value="([^"\n]*)"',
)
_DEFINITION = r"""\bdefine\( *['"](\w+)['"] *, *'([^'\n]*)['"]"""  # in PHP
_URL = r"""://[^\s"'<>\\]+"""
_LOGINS = ("_auth", "auth", "npmauthident", "authorization")  # whatever their value looks like
_PUNCTUATION = str.maketrans("", "", "+/_.-")
_BY_FILE = {"netrc": r"\bpassword\s+(\S+)", "pgpass": r"(?m):([^:\n]+)$", "htpasswd": r"(?m):(\S+)$"}


def credentials_in_file(path: str, data: bytes) -> dict[str, str]:
    """Return each credential, with the name that it stands under."""
    name, text = name_of(path).lower(), _text_of(data).replace("\r", "\n")
    is_env = name.endswith((".env", ".vars")) or name.startswith((".env", ".dev.vars")) or ".envs/" in path
    pairs = list(env_entries(data) if is_env else _pairs_in(text, name.endswith(SOURCE_ENDINGS)))
    found = {value: key for key, raw in pairs for value in _credentials(key, raw.strip(), any_name=is_env)}
    for pattern in (pattern for kind, pattern in _BY_FILE.items() if kind in name):
        found |= dict.fromkeys(filter(could_be_secret, re.findall(pattern, text)), "a password")
    is_one_word = len(words := text.split()) == 1 and words[0].strip("=").translate(_PUNCTUATION).isalnum()
    if is_one_word and not (is_env and pairs):
        found |= dict.fromkeys(filter(could_be_secret, words), "the key")
    return dict(islice(found.items(), _MAX_VALUES))


def secrets_in_files(repo: str, paths: Iterable[str]) -> Iterator[Secret]:
    """Yield the credentials in these files of the repository. Links are followed."""
    for path in paths:
        for value, name in credentials_in_file(path, head(f"{repo}/{path}", _MAX_BYTES)).items():
            yield Secret(value.encode(errors="surrogateescape"), f"{name} in {path}")


def masked(path: str, data: bytes) -> bytes:
    """Replace each credential by a placeholder. Every line stays in its place."""
    text, values = with_placeholders(path, data)
    return _bytes_like(data, text) if values else data


def with_placeholders(path: str, data: bytes) -> tuple[str, dict[str, str]]:
    """Return a file's text with placeholders, and the credential that each of them stands for."""
    text = _text_of(data)
    raw = text.encode(errors="surrogateescape")
    keys = (line for hit in find_shapes(raw) for line in os.fsdecode(raw[hit.start : hit.end]).splitlines())
    values = sorted({*credentials_in_file(path, data), *filter(str.strip, keys)}, key=len, reverse=True)
    values = [value for value in values if not value.startswith(PLACEHOLDER)]
    if not values:
        return text, {}
    numbers: dict[str, int] = {}
    pattern = "|".join(map(re.escape, values))
    text = re.sub(pattern, lambda found: f"{PLACEHOLDER}{numbers.setdefault(found[0], len(numbers) + 1)}", text)
    return text, {f"{PLACEHOLDER}{number}": value for value, number in numbers.items()}


def unmasked(path: str, real: bytes, edited: bytes) -> bytes:
    """Put each credential of the real file back into an edit of its masked form, on its own unchanged line only."""
    pairs = zip(_text_of(masked(path, real)).split("\n"), _text_of(real).split("\n"), strict=True)
    waiting = [(shown.rstrip("\r"), line.rstrip("\r")) for shown, line in pairs if shown != line]
    lines = _text_of(edited).split("\n")
    for shown, line in waiting:
        if (number := next((n for n, each in enumerate(lines) if each.rstrip("\r") == shown), None)) is not None:
            lines[number] = line + lines[number][len(shown) :]
    restored = _bytes_like(edited, "\n".join(lines))
    # An edit of other lines can take away the name by which a credential is known, and a later run would then see it.
    still_shown = _text_of(masked(path, restored))
    return edited if any(value in still_shown for value in credentials_in_file(path, real)) else restored


def find_placeholders(data: bytes) -> list[Hit]:
    mark, what = PLACEHOLDER.encode(), "a placeholder, which stands for a credential only on its own unchanged line"
    ends = (start + len(mark) for start in occurrences(data, mark))
    return [Hit(end - len(mark), end + 1, what) for end in ends if data[end : end + 1].isdigit()]


def _pairs_in(text: str, is_source: bool) -> Iterator[tuple[str, str]]:
    for pattern in (_PAIRS[0], _DEFINITION) if is_source else _PAIRS:  # in source code, a bare value is an expression
        for found in re.finditer(pattern, text):
            name, value = (group for group in found.groups() if group is not None)
            yield name, value
    yield from (("a URL", "x" + url) for url in re.findall(_URL, text))


def _credentials(name: str, value: str, *, any_name: bool) -> Iterator[str]:
    if not any_name and name.lower() in _LOGINS and could_be_secret(login := value.rpartition(" ")[2]):
        yield login
    elif any_name or name.lower() != "key" or looks_random(value):  # in data, `key` mostly names something
        name = name if any_name else re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name)
        yield from credentials_in(name, value, any_name=any_name)


def _text_of(data: bytes) -> str:
    is_utf8 = encoding_of(data) == "utf-8-sig"
    return data.decode("utf-8", "surrogateescape") if is_utf8 else data.decode(encoding_of(data), "replace")


def _bytes_like(original: bytes, text: str) -> bytes:
    is_utf8 = encoding_of(original) == "utf-8-sig"
    return text.encode("utf-8", "surrogateescape") if is_utf8 else text.encode(encoding_of(original))
