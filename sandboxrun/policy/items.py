"""The items of a policy's lists that have keys of their own: checks, sinks, credentials, users and quotas.

Each validating function comes before the type whose annotation uses it.
"""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from sandboxrun.policy.hosts import HostEntry, SingleHost
from sandboxrun.policy.patterns import check_pattern
from sandboxrun.policy.values import Count, Methods, Pattern, Patterns, Time, UrlPaths, Variable, check_exact_path


def _check_regex(text: str) -> None:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None


def _check_schema(schema: Any) -> None:
    if isinstance(schema, str):
        check_exact_path(schema)
    elif not isinstance(schema, dict) or not schema:
        raise ValueError("write a JSON Schema here, or the path of one in the repository")


def _check_neighbour(path: str) -> None:
    check_pattern(path)
    if "*" in path or path.startswith("/") or path.endswith("/"):
        raise ValueError("name one file, from the folder of the matched file, such as prompts/system.md")


def _check_values(values: dict[str, Any]) -> None:
    for key, value in values.items():
        items = value if isinstance(value, tuple) else (value,)
        if "" in key.split(".") or not items or any(isinstance(item, dict | tuple) for item in items):
            raise ValueError(f"'{key}': give a dotted key one value or a list of values, as in `tools.shell: true`")


_Regex = Annotated[str, _check_regex]
_Values = Annotated[dict[str, Any], _check_values]


class Check(Struct, frozen=True):
    name: str = ""
    files: Patterns = ()
    file: Pattern | None = None
    beside: Annotated[str, _check_neighbour] | None = None
    if_exists: Pattern | None = None
    forbid: _Values = {}
    expect: _Values = {}
    schema: Annotated[Any, _check_schema] = None
    require_text: _Regex | None = None
    added_lines: _Regex | None = None
    removed_lines: _Regex | None = None
    run: tuple[str, ...] = ()
    scripts: Patterns = ()  # files that `run` depends on, beyond those that its arguments name
    timeout: Time = "10m"
    action: Literal["refuse", "hold", "warn"] = "refuse"

    def __post_init__(self) -> None:
        if (self.reads_files or self.beside) and not self.patterns:
            raise ValueError("it names no file to judge; add `files`")
        if self.scripts and not self.run:
            raise ValueError("`scripts` are those of a command; add `run`")
        if self.run and (not self.run[0] or (len(self.run) == 1 and " " in self.run[0])):
            raise ValueError("`run` is a list, with no shell: write [make, test] or [sh, -c, 'make test']")
        self._check_purpose()

    def _check_purpose(self) -> None:
        if not (self.reads_files or self.beside or self.run):
            raise ValueError(
                "it tests nothing; add forbid, expect, schema, require_text, added_lines, removed_lines, beside or run"
            )

    @property
    def patterns(self) -> tuple[str, ...]:
        return (*self.files, self.file) if self.file else self.files

    @property
    def title(self) -> str:
        return self.name or " ".join(self.run) or ", ".join(self.patterns)

    @property
    def reads_values(self) -> bool:
        return bool(self.forbid or self.expect or self.schema)

    @property
    def reads_lines(self) -> bool:
        return self.added_lines is not None or self.removed_lines is not None

    @property
    def reads_files(self) -> bool:
        return self.reads_values or self.reads_lines or self.require_text is not None


class Requirement(Check, frozen=True):
    """A check on the repository before the run. It may ask for no more than that its files exist."""

    def _check_purpose(self) -> None:
        if not (self.patterns or self.run):
            raise ValueError("it tests nothing; add `file` or `run`")
        if self.reads_lines:
            raise ValueError("no line has changed before the run; put added_lines and removed_lines under `checks`")
        if self.action != "refuse":
            raise ValueError("a requirement that is not met always denies the run; remove `action`")


def check_url(url: str) -> None:
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?([/?][!-~]*)?", url, re.ASCII):
        raise ValueError("write a URL such as https://host/path, with no spaces, user or password")


def _check_room(room: str) -> None:
    if not re.fullmatch(r"!\S+|#\S+:\S+", room):
        raise ValueError("write a room's id or alias in quotes, such as '!abc:example.org' or '#audit:example.org'")


def _check_argv(argv: tuple[str, ...]) -> None:
    if not argv or not re.fullmatch(r"~?/.+|[^/\s]+", argv[0]):
        raise ValueError("write a list, such as [program, argument]; a program's path starts with / or ~/")


class Matrix(Struct, frozen=True):
    homeserver: Annotated[str, check_url]
    room: Annotated[str, _check_room]
    token_env: Variable


class Webhook(Struct, frozen=True, forbid_unknown_fields=True):
    url: str | None = None
    url_env: str | None = None
    token_env: str | None = None


def as_webhook(value: object) -> Webhook:
    """Validate a webhook's settings, in which a URL alone is short for `{url: URL}`."""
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
        """The environment variables that hold the sink's secrets."""
        if self.webhook:
            webhook = as_webhook(self.webhook)
            return [name for name in (webhook.url_env, webhook.token_env) if name]
        return [self.matrix.token_env] if self.matrix else []

    @property
    def name(self) -> str:
        """A name that is safe to show. It leaves out a webhook's path, which is often its password."""
        if self.webhook:
            webhook = as_webhook(self.webhook)
            return "webhook " + (re.split("[/?]", webhook.url)[2] if webhook.url else f"${webhook.url_env}")
        if self.command:
            return f"command {self.command[0]}"
        return f"matrix {self.matrix and self.matrix.room}"


class Credential(Struct, frozen=True):
    env: Variable
    upstream: str = ""  # the API behind a gateway, whose local URL is in `url_env`
    url_env: Variable | None = None
    hosts: tuple[SingleHost, ...] = ()  # or else the hosts on the way to which the proxy adds it
    methods: Methods | None = None
    paths: UrlPaths | None = None
    from_command: Annotated[tuple[str, ...], _check_argv] | None = None

    def __post_init__(self) -> None:
        if bool(self.upstream) != bool(self.url_env) or not (self.hosts or self.upstream):
            raise ValueError("say where it may go: add `hosts`, or both `upstream` and `url_env`")
        if not self.entries and (self.methods, self.paths) != (None, None):
            raise ValueError("`methods` and `paths` limit its `hosts`; add those")

    @property
    def entries(self) -> list[HostEntry]:
        return [HostEntry(host, self.methods, self.paths) for host in self.hosts]


class Users(Struct, frozen=True):
    allow: tuple[str, ...] = ()
    from_env: Variable | None = None


class Quota(Struct, frozen=True):
    name: str
    max: Count
    per: Time
    creates: Pattern | None = None  # without it, the quota counts runs
    field: str | None = None  # the key to read from each created file, for the audit trail
    max_from_env: Variable | None = None
    per_user: bool = False

    @property
    def account(self) -> str:
        """The quota's key in the ledger. Policies that count the same thing under the same name share it."""
        return f"{self.name}:{self.creates or ''}"
