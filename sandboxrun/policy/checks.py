"""The keys of `checks` and `requires`."""

import re
from typing import Annotated, Any, Literal

from msgspec import Struct

from sandboxrun.policy.patterns import check_pattern
from sandboxrun.policy.values import Pattern, Patterns, Time, check_exact_path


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


Regex = Annotated[str, _check_regex]
Values = Annotated[dict[str, Any], _check_values]


class Check(Struct, frozen=True):
    name: str = ""
    files: Patterns = ()
    file: Pattern | None = None
    beside: Annotated[str, _check_neighbour] | None = None
    if_exists: Pattern | None = None
    forbid: Values = {}
    expect: Values = {}
    schema: Annotated[Any, _check_schema] = None
    require_text: Regex | None = None
    added_lines: Regex | None = None
    removed_lines: Regex | None = None
    run: tuple[str, ...] = ()
    scripts: Patterns = ()  # what `run` grades with, beyond what its arguments show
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
    """A check on the repository before the run. That its files exist is test enough."""

    def _check_purpose(self) -> None:
        if not (self.patterns or self.run):
            raise ValueError("it tests nothing; add `file` or `run`")
        if self.reads_lines:
            raise ValueError("no line has changed before the run; put added_lines and removed_lines under `checks`")
        if self.action != "refuse":
            raise ValueError("a requirement that is not met always denies the run; remove `action`")
