"""Telling a credential from a setting, by a variable's name and value."""

from collections.abc import Iterator
from itertools import pairwise

from sandboxrun.policy.builtin import looks_secret

_SHORTEST = 6
_SECRET_ENDINGS = ("PASSWORD", "PASSWD", "PASS", "PASSPHRASE", "PWD", "PW", "SECRET", "TOKEN", "KEY", "SALT")
_SETTING_ENDINGS = (
    "_ID", "_SHA", "_COMMIT", "_VERSION", "_FILE", "_PATH", "_DIR", "_SOCK", "_NAME", "_USER", "_USERNAME", "_EMAIL",
    "_HOST", "_DOMAIN", "_TYPE", "_REGION", "_ALGORITHM", "_ADDRESS", "_TTL", "_TIMEOUT", "_MANAGER", "PUBLIC_KEY",
)  # fmt: skip
_STOCK_WORDS = frozenset(
    """
    password passwd secret postgres postgresql mysql mariadb mongodb rabbitmq minioadmin default disabled enabled
    required optional development production staging testing undefined localhost ollama lm-studio not-needed
    """.split()  # noqa: SIM905
)
_PLACEHOLDER_MARKS = (
    "changeme", "change-me", "change_me", "replace-me", "replace_me", "placeholder", "your-", "your_", "xxxxx", "****"
)  # fmt: skip


def could_be_secret(value: str) -> bool:
    """Whether it is too particular to turn up in honest work."""
    lower = value.lower()
    if len(value) < (8 if value.isalpha() or value.isdigit() else _SHORTEST) or len(set(value)) < 4:
        return False
    is_reference = value.startswith(("${", "$(", "{{")) or (
        value[0] == "$" and value[1:].isidentifier() and value.isupper()
    )
    if is_reference or value[0] + value[-1] == "<>" or lower in _STOCK_WORDS:
        return False
    return _looks_random(value) or not any(mark in lower for mark in _PLACEHOLDER_MARKS)


def credentials_in(name: str, value: str, *, any_name: bool) -> Iterator[str]:
    """The value, or the parts of a URL, that are credentials. With `any_name`, looking random is enough."""
    if len(value) < _SHORTEST:
        return
    name = name.upper()
    if "://" in value:
        parts = _in_url(value, has_token=any_name or looks_secret(name))
        yield from filter(could_be_secret, parts)
    elif _is_credential(name, value, any_name) and could_be_secret(value):
        yield value
        if value.startswith(("Bearer ", "Basic ")) and could_be_secret(token := value.partition(" ")[2]):
            yield token


def _is_credential(name: str, value: str, any_name: bool) -> bool:
    is_path = value.startswith(("/", "./", "../", "~/")) and not (
        name.endswith(_SECRET_ENDINGS) and _looks_random(value)
    )
    if is_path or name.endswith(_SETTING_ENDINGS):
        return False
    if not looks_secret(name):
        return any_name and "PUBLIC" not in name and _looks_random(value)
    if name.endswith(_SECRET_ENDINGS) or "PASSWORD" in name or _looks_random(value):
        return True
    return len(value) >= 12 and any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _looks_random(value: str) -> bool:
    """Whether it has a long word that keeps changing between letters and digits."""
    words = "".join(letter if letter.isalnum() else " " for letter in value).split()
    return any(sum(a.isdigit() != b.isdigit() for a, b in pairwise(word)) >= 4 for word in words if len(word) >= 16)


def _in_url(url: str, *, has_token: bool) -> Iterator[str]:
    authority, _, rest = url.partition("://")[2].partition("/")
    user, _, password = authority.rpartition("@")[0].partition(":")
    yield password
    if "%" in password:
        from urllib.parse import unquote

        yield unquote(password)
    if _looks_random(user):
        yield user
    path, _, query = rest.partition("?")
    if has_token:
        yield from filter(_looks_random, path.split("/")[-1:])
    for name, _, value in (pair.partition("=") for pair in query.split("&")):
        if value and _is_credential(name.upper(), value, False):
            yield value
