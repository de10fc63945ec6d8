"""Reading env files with python-dotenv, and telling the credentials among variables from mere settings."""

import io
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise, takewhile
from types import ModuleType
from typing import Any
lazy import shlex
lazy from importlib.machinery import PathFinder
lazy from urllib.parse import unquote

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import UsageError
from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.policy.load import read_file
from sandboxrun.policy.text import CURLY_QUOTES, encoding_of, typo_hint
from sandboxrun.secrets.detectors import Secret

_MAX_BYTES = 1 << 20
_SHORTEST = 6
_SPECIAL = frozenset("`#\\$;'\" ")  # the characters that readers of env files disagree on
_SECRET_ENDINGS = ("PASSWORD", "PASSWD", "PASS", "PASSPHRASE", "PWD", "PW", "SECRET", "TOKEN", "KEY", "SALT")
_SECRET_PARTS = (
    "KEY", "TOKEN", "SECRET", "PASS", "CRED", "AUTH", "PRIVATE", "COOKIE", "SESSION", "SALT", "WEBHOOK", "_PWD"
)  # fmt: skip
_SECRET_WORDS = frozenset({"DSN", "PAT", "PW", "JWT", "SK"})
_SETTING_ENDINGS = (
    "_ID", "_SHA", "_COMMIT", "_VERSION", "_FILE", "_PATH", "_DIR", "_SOCK", "_NAME", "_USER", "_USERNAME", "_EMAIL",
    "_HOST", "_DOMAIN", "_TYPE", "_REGION", "_ALGORITHM", "_ADDRESS", "_TTL", "_TIMEOUT", "_MANAGER", "PUBLIC_KEY",
)  # fmt: skip
_COMMON_VALUES = frozenset(
    """
    password passwd secret postgres postgresql mysql mariadb mongodb rabbitmq minioadmin default disabled enabled
    required optional development production staging testing undefined localhost ollama lm-studio not-needed
    """.split()  # noqa: SIM905
)
_PLACEHOLDER_MARKS = (
    "changeme", "change-me", "change_me", "replace-me", "replace_me", "placeholder", "your-", "your_", "xxxxx", "****"
)  # fmt: skip
# The key variables of every shipped agent have these endings, which saves reading their profiles.
KEY_ENDINGS = ("_API_KEY", "AUTH_TOKEN", "_TOKEN_BEDROCK")


class EnvText(Struct, frozen=True):
    entries: list[tuple[str, str]]
    unparsed: list[tuple[int, str]]  # each text that is not NAME=value, with the number of its first line


class EnvEntry(Struct, frozen=True):
    file: str
    name: str
    value: str


def parse_env(data: bytes) -> EnvText:
    encoding = encoding_of(data)
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")
    text = io.StringIO(text, newline=None).read().replace("\n\ufeff", "\n")  # joined files keep their BOMs
    found = EnvText([], [])
    for binding in _dotenv_parser().parse_stream(io.StringIO(text)):
        source = binding.original.string
        is_curly = source.partition("=")[2].lstrip().startswith(tuple(CURLY_QUOTES))
        if binding.key and binding.value is not None and not is_curly and "\0" not in source:
            found.entries.append((binding.key, binding.value))
        elif binding.error or binding.key:
            blank = source.removesuffix(source.lstrip())
            found.unparsed.append((binding.original.line + blank.count("\n"), source.strip()))
    return found


def env_entries(data: bytes) -> Iterator[tuple[str, str]]:
    """Yield each name and value, also from lines that are not quite NAME=value, since those may hold a secret too."""
    found = parse_env(data)
    yield from found.entries
    values = {value for _, value in found.entries}
    for line in data.decode(encoding_of(data), "replace").splitlines():
        if "=" in line and not line.lstrip().startswith("#") and not _SPECIAL.isdisjoint(line.partition("=")[2]):
            yield from ((name, value) for name, value in _other_readings(line) if value.strip() not in values)
    for _, text in found.unparsed:
        for name, value in re.findall(r"(?m)^[^#=\n]*?\b(\w+)[ \t]*[=:](.*)", text.replace("\0", "")):
            yield name, value.partition(" #")[0].strip(" \t;,'\"`" + CURLY_QUOTES)


def read_env_entries(repo: str, paths: Iterable[str]) -> list[EnvEntry]:
    """Read those of the repository's paths that are named like env files. Links are followed."""
    entries = []
    for path in paths:
        if "env" in name_of(path).lower():
            folder, name = os.path.split(os.path.realpath(f"{repo}/{path}"))
            with log.best_effort(f"read {path}"), Tree(folder) as tree:
                data = tree.read(name, _MAX_BYTES)
                entries += [EnvEntry(path, *entry) for entry in env_entries(data)] if data else []
    return entries


def read_env_file(path: str, name: str) -> dict[str, str]:
    """Read the file of `--env-file`, in which a line that cannot be parsed is an error. `name` is for messages."""
    found = parse_env(read_file(path))
    if found.unparsed:
        number, line = found.unparsed[0]  # the line may hold a secret, so it is not quoted
        if "\0" in line:
            raise UsageError(f"{name} is not UTF-8 text; it may be UTF-16", "save it as UTF-8")
        hint = typo_hint(line, takes_tabs=True) or "check its quotes, or start it with #"
        raise UsageError(f"{name}:{number}: this is not NAME=value", hint)
    return dict(found.entries)


def could_be_secret(value: str) -> bool:
    """Tell whether the value is distinctive enough that it would not turn up in ordinary work by chance."""
    lower = value.lower()
    if len(value) < (8 if value.isalpha() or value.isdigit() else _SHORTEST) or len(set(value)) < 4:
        return False
    is_variable = value[0] == "$" and value[1:].isidentifier() and value.isupper()
    is_reference = is_variable or value.startswith(("${", "$(", "{{"))
    if is_reference or value[0] + value[-1] == "<>" or lower in _COMMON_VALUES:
        return False
    return looks_random(value) or not any(mark in lower for mark in _PLACEHOLDER_MARKS)


def credentials_in(name: str, value: str, *, any_name: bool) -> Iterator[str]:
    """Yield the value if it is a credential, or the credentials in a URL. With `any_name`, looking random is enough."""
    if len(value) < _SHORTEST:
        return
    name = name.upper()
    if "://" in value:
        parts = _credentials_in_url(value, has_token=any_name or is_secret_variable(name))
        yield from filter(could_be_secret, parts)
    elif _is_credential(name, value, any_name) and could_be_secret(value):
        yield value
        if value.startswith(("Bearer ", "Basic ")) and could_be_secret(token := value.partition(" ")[2]):
            yield token


def is_secret_variable(variable: str) -> bool:
    """Tell whether an environment variable's name suggests a credential."""
    name = variable.upper().replace("AUTHORIZ", "AUTH").replace("AUTHOR", "-")
    return any(part in name for part in _SECRET_PARTS) or not _SECRET_WORDS.isdisjoint(name.split("_"))


def secrets_in_environment(
    environ: Mapping[str, str], declared: Container[str], from_env_file: Container[str]
) -> Iterator[Secret]:
    """Yield the credentials among the variables. Those that are `declared` are known to hold a key."""
    for name, value in environ.items():
        if (name in declared or name.endswith(KEY_ENDINGS)) and could_be_secret(value.strip()):
            yield Secret(os.fsencode(value.strip()), name, is_certain=True)
        for part in credentials_in(name, value.strip(), any_name=name in from_env_file):
            yield Secret(os.fsencode(part), name)


@cache
def _dotenv_parser() -> Any:
    """Load dotenv.parser without its package, which would import logging, pathlib and more. That saves 6 ms a run."""
    package = PathFinder.find_spec("dotenv")
    spec = PathFinder.find_spec("dotenv.parser", package.submodule_search_locations if package else None)
    assert spec and spec.loader
    spec.loader.exec_module(parser := ModuleType(spec.name))
    return parser


def _other_readings(line: str) -> Iterator[tuple[str, str]]:
    """Yield what Node and a shell make of a line, where they may differ from python-dotenv."""
    name, _, value = (part.strip() for part in line.partition("="))
    name = name.rpartition(" ")[2]
    is_quoted = value[:1] in ("'", '"', "`") and value[0] in value[1:]
    yield name, value[1:].partition(value[0])[0] if is_quoted else value.partition("#")[0]
    yield from ((name, default) for default in re.findall(r"\$\{\w+:?[-=]([^}]+)\}", value))
    with suppress(ValueError):  # a quote is closed only on a later line
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";")
        lexer.whitespace_split, lexer.commenters = True, ""
        words = [word.partition("=") for word in takewhile(lambda word: not word.startswith("#"), lexer)]
        yield from ((name, value) for name, _, value in words if name.isidentifier() and len(value) >= _SHORTEST)


def _is_credential(name: str, value: str, any_name: bool) -> bool:
    is_path = value.startswith(("/", "./", "../", "~/"))
    if is_path and not (name.endswith(_SECRET_ENDINGS) and looks_random(value)):
        return False
    if name.endswith(_SETTING_ENDINGS):
        return False
    if not is_secret_variable(name):
        return any_name and "PUBLIC" not in name and looks_random(value)
    if name.endswith(_SECRET_ENDINGS) or "PASSWORD" in name or looks_random(value):
        return True
    return len(value) >= 12 and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def looks_random(value: str) -> bool:
    """Tell whether the value has a long word that keeps changing between letters and digits."""
    words = "".join(letter if letter.isalnum() else " " for letter in value).split()
    return any(sum(a.isdigit() != b.isdigit() for a, b in pairwise(word)) >= 4 for word in words if len(word) >= 16)


def _credentials_in_url(url: str, *, has_token: bool) -> Iterator[str]:
    authority, _, rest = url.partition("://")[2].partition("/")
    user, _, password = authority.rpartition("@")[0].partition(":")
    yield password
    if "%" in password:
        yield unquote(password)
    if looks_random(user):
        yield user
    path, _, query = rest.partition("?")
    if has_token:
        yield from filter(looks_random, path.split("/")[-1:])
    for name, _, value in (pair.partition("=") for pair in query.split("&")):
        if value and _is_credential(name.upper(), value, False):
            yield value
