"""The keys of `audit`."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from sandboxrun.policy.values import Variable


def check_url(url: str) -> None:
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?([/?][!-~]*)?", url, re.ASCII):
        raise ValueError("write a URL such as https://host/path, with no spaces, user or password")


def _check_room(room: str) -> None:
    if not re.fullmatch(r"!\S+|#\S+:\S+", room):
        raise ValueError("write a room's id or alias in quotes, such as '!abc:example.org' or '#audit:example.org'")


def _check_argv(argv: tuple[str, ...]) -> None:
    if not argv or not re.fullmatch(r"~?/.+|[^/\s]+", argv[0]):
        raise ValueError("write a list, such as [logger, -t, sandboxrun]; a program's path starts with / or ~/")


class Matrix(Struct, frozen=True):
    homeserver: Annotated[str, check_url]
    room: Annotated[str, _check_room]
    token_env: Variable


class Webhook(Struct, frozen=True, forbid_unknown_fields=True):
    url: str | None = None
    url_env: str | None = None
    token_env: str | None = None


def as_webhook(value: object) -> Webhook:
    """A URL alone is short for `{url: URL}`."""
    try:
        webhook = msgspec.convert({"url": value} if isinstance(value, str) else value, Webhook)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}; write a URL, or the keys url, url_env and token_env") from None
    if (webhook.url is None) == (webhook.url_env is None):
        raise ValueError("give either url or url_env")
    if webhook.url is not None:
        check_url(webhook.url)
    if not all(name is None or name.isidentifier() for name in (webhook.url_env, webhook.token_env)):
        raise ValueError("url_env and token_env take a variable's name, not its value")
    return webhook


class Sink(Struct, frozen=True):
    matrix: Matrix | None = None
    webhook: Annotated[Any, as_webhook] | None = None
    command: Annotated[tuple[str, ...], _check_argv] | None = None

    def __post_init__(self) -> None:
        if [self.matrix, self.webhook, self.command].count(None) != 2:
            raise ValueError("each item has exactly one of matrix, webhook and command")

    @property
    def variables(self) -> list[str]:
        """Those that hold its secrets."""
        if self.webhook:
            webhook = as_webhook(self.webhook)
            return [name for name in (webhook.url_env, webhook.token_env) if name]
        return [self.matrix.token_env] if self.matrix else []

    @property
    def name(self) -> str:
        """Safe to show: a webhook's path is often its password."""
        if self.webhook:
            webhook = as_webhook(self.webhook)
            return "webhook " + (re.split("[/?]", webhook.url)[2] if webhook.url else f"${webhook.url_env}")
        return f"command {self.command[0]}" if self.command else f"matrix {self.matrix and self.matrix.room}"


class Audit(Struct, frozen=True):
    sinks: tuple[Sink, ...] = ()
