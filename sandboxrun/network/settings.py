"""Finding the host for which each placeholder in a file of settings, such as .npmrc, is good."""

import os
import re
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

lazy import yaml

from sandboxrun.fs.host import head
from sandboxrun.network.plan import HostKey
from sandboxrun.policy.hosts import parse_rules
from sandboxrun.secrets.credentials import PLACEHOLDER, with_placeholders
from sandboxrun.workspace.survey import Survey

_MAX_BYTES = 1 << 20
_AUTHORITY = re.compile(r"\s*(?:https?:)?//(?:[^/\\?#\s]*@)?+([^/\\\s?#]+)")
_URL_KEYS = ("url", "npmRegistryServer")
_DEFAULT_REGISTRY = {"npmAuthToken": "//registry.yarnpkg.com", "npmAuthIdent": "//registry.yarnpkg.com"}


def keys_in_settings(survey: Survey) -> Iterator[HostKey]:
    """Read the user's own files, before the command starts. What the command makes of its copies does not count."""
    for path in sorted(survey.masked):
        data = head(f"{survey.repo}/{path}", _MAX_BYTES)
        if PLACEHOLDER.encode() in data.replace(b"\0", b""):  # one of the file's own could claim another host's key
            continue
        text, values = with_placeholders(path, data)
        text = text.replace(PLACEHOLDER, mark := f"x{os.urandom(8).hex()}x")  # so could one that is spelt with escapes
        for url, value in _in_lines(text) if path.endswith("npmrc") else _in_document(text):
            names = (PLACEHOLDER + number for number in re.findall(rf"{mark}(\d+)", value))
            secrets = {name: values[name] for name in names if name in values}
            if url.rstrip().endswith(":_password"):
                secrets |= {_as_npm_decodes(name): _as_npm_decodes(value) for name, value in secrets.items()}
            if secrets and (found := _AUTHORITY.match(url)) and "*" not in found[1]:
                with suppress(ValueError):  # it names no host that a policy could allow
                    yield HostKey(parse_rules(found[1]), secrets, is_required=False)


def _as_npm_decodes(text: str) -> str:
    """Return what npm sends for a password. It decodes every password as base64, even a placeholder."""
    digits = re.sub(r"[^A-Za-z0-9+/_-]", "", text)
    return urlsafe_b64decode(digits + "A" * (-len(digits) % 4))[: len(digits) * 3 // 4].decode(errors="replace")


def _in_lines(text: str) -> Iterator[tuple[str, str]]:
    """Yield a URL and a value for each line. npm ties a credential to the URL in its key."""
    for key, _, value in (line.strip().lstrip("\ufeff").partition("=") for line in text.splitlines()):
        if not key.startswith(("#", ";")):
            yield (key if key.startswith("//") else value.strip("\"' ")), value


def _in_document(text: str) -> Iterator[tuple[str, str]]:
    """Yield each text in a JSON or YAML document with the URL that it, its mapping or a key above it names."""
    pending: list[tuple[str, Any]] = []
    # A bad escape raises the last two. No placeholder of a file that cannot be read is good for anything.
    with suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
        pending.append(("", yaml.load(text.expandtabs(1), yaml.BaseLoader)))
    seen = set()  # an alias can lead back to its own mapping
    for url, node in pending:
        if isinstance(node, str):
            yield (node if _AUTHORITY.match(node) else url), node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            own = next((node[key] for key in _URL_KEYS if isinstance(node.get(key), str)), url)
            for key, value in node.items():
                pending.append((key if _AUTHORITY.match(key) else own or _DEFAULT_REGISTRY.get(key, ""), value))
