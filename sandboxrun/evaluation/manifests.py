"""What a package's manifest makes the host run on installing or committing, and which dependencies it has."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sandboxrun.policy.text import plain_json

MANIFESTS = ("package.json", "package.json5", "package.yaml", "composer.json")
_AUTOMATIC = (
    r"(?:pre|post)?(?:install|uninstall|prepare|dependencies)|prepublish|pnpm:devPreinstall"
    r"|(?:pre|post)-?(?:commit|push|merge|checkout|rebase|rewrite)|(?:prepare-?)?commit-?msg"
    r"|(?:pre|post)-(?:install-cmd|update-cmd|autoload-dump|package-\w+|root-package-install)"
)
_HOOK_SECTIONS = ("husky", "simple-git-hooks", "gitHooks", "git-hooks", "pre-commit", "lint-staged", "nano-staged")
_DEPENDENCY_SECTIONS = (
    "dependencies", "devDependencies", "optionalDependencies", "peerDependencies", "require", "require-dev"
)  # fmt: skip
_SCRIPT_RUNNERS = r"\b(?:npm|pnpm|yarn|bun|composer|run-[sp]|npm-run-all|concurrently|--run)\b([^;&|\n]*)|@([\w:-]+)"


def parse_json(text: str) -> dict[str, Any] | None:
    """Read a JSON object, which may have comments and trailing commas. Return None for anything else."""
    for clean in (str, plain_json):  # most files need no cleaning
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(clean(text), type=dict)
    return None


def strings_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), str):
            yield each
        elif isinstance(each, dict | list):
            pending += reversed(each.values() if isinstance(each, dict) else each)


class Manifest:
    def __init__(self, text: str) -> None:
        self._data = parse_json(text) or {}
        self.scripts = {name: "\n".join(strings_in(value)) for name, value in self._section("scripts").items()}
        sections = {name: self._data.get(name) for name in _HOOK_SECTIONS}
        sections |= {"ghooks": self._section("config").get("ghooks"), "hooks": self._section("extra").get("hooks")}
        self.hooks = {name: value for name, value in sections.items() if value}
        # A package manager may read what we cannot, so such a text counts as one script if it could hold any.
        if not self._data and re.search(rf"\\|\b(?:{_AUTOMATIC}|{'|'.join(_HOOK_SECTIONS)})\b(?<!dependencies)", text):
            self.hooks["text that is not plain JSON"] = [text]

    def _section(self, name: str) -> dict[str, Any]:
        return section if isinstance(section := self._data.get(name), dict) else {}

    def dependencies(self) -> set[str]:
        return {name for section in _DEPENDENCY_SECTIONS for name in self._section(section)}

    def automatic(self, callers: Iterable[str] = ()) -> dict[str, object]:
        """Return the hooks and scripts that run unasked, with the scripts that they or the `callers` call."""
        found: dict[str, object] = {name: text for name, text in self.scripts.items() if re.fullmatch(_AUTOMATIC, name)}
        listed = (f"npm run {name}" for name in strings_in(self.hooks.get("pre-commit")))  # these are names of scripts
        pending = [*callers, *listed, *strings_in(found), *strings_in(self.hooks)]
        for text in pending:
            for name in self._called_by(text):
                if name not in found:
                    found[name] = self.scripts[name]
                    pending.append(self.scripts[name])
        return found | {f"{name} (hooks)": value for name, value in self.hooks.items()}

    def _called_by(self, text: str) -> Iterator[str]:
        for match in re.finditer(_SCRIPT_RUNNERS, text):
            for word in re.findall(r"[^\s\"']+", match[1] or match[2] or ""):
                start, star, _ = (word := word.removeprefix("npm:")).partition("*")
                for name in [name for name in self.scripts if name.startswith(start)] if star and start else [word]:
                    yield from (each for each in (f"pre{name}", name, f"post{name}") if each in self.scripts)
