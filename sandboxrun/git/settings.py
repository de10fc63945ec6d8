"""The short list of the user's git settings that the command gets, with no credential in it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandboxrun.repo.git import Checkout, read_or_empty

_PLAIN = (
    "user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email", "init.defaultbranch",
    "extensions.objectformat", "pull.rebase", "pull.ff", "core.repositoryformatversion", "core.filemode", "core.eol",
    "core.symlinks", "core.ignorecase", "core.autocrlf", "core.sparsecheckout", "core.sparsecheckoutcone",
    "submodule.active", "submodule.ignore", "status.showuntrackedfiles",
)  # fmt: skip
_PLAIN_IN_SUBSECTION = r"branch\..*\.merge|remote\.[^:]*\.fetch|submodule\.[^:]*\.(active|ignore)"
_ADDRESSES = r"(remote|submodule)\.[^:]*\.url|branch\..*\.remote"
# The workspace's files have other inodes and ctimes than the index knows, and nothing is worth packing.
_FIXED = [("core.checkstat", "minimal"), ("core.trustctime", "false"), ("gc.auto", "0"), ("maintenance.auto", "false")]


def config_text(checkout: Checkout, environ: Mapping[str, str]) -> bytes:
    lines = []
    for key, value in _settings(checkout, environ):
        section, _, name = key.rpartition(".")
        section, _, subsection = section.partition(".")
        header = f"{section} {_quoted(subsection)}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return os.fsencode("".join(lines))


def _settings(checkout: Checkout, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for part in ("name", "email"):  # the last value wins, so these only fill a gap
        if value := environ.get(f"GIT_AUTHOR_{part.upper()}") or (part == "email" and environ.get("EMAIL")):
            yield f"user.{part}", value
    for key, value in checkout.config:
        if key in _PLAIN or re.fullmatch(_PLAIN_IN_SUBSECTION, key):
            yield key, value
        elif re.fullmatch(_ADDRESSES, key) and (address := without_credentials(value)):
            yield key, address
    for key in ("author.name", "author.email", "committer.name", "committer.email"):
        if value := environ.get("GIT_" + key.upper().replace(".", "_")):
            yield key, value
    yield from _FIXED


def without_credentials(address: str) -> str:
    """Empty for a remote helper's address, which can be any command line."""
    if re.match(r"[\w+.-]+::", address):
        return ""
    scheme, separator, rest = address.rpartition("://")
    login, at, place = rest.rpartition("@")
    is_account = at and ":" not in login and (not separator or "ssh" in scheme)
    if separator and (re.search("[?#]", login) or not re.fullmatch(r"[\w+.-]+", scheme)):
        return ""
    return scheme + separator + (login + at if is_account else "") + re.split("[?#]", place)[0]


def rule_files(checkout: Checkout, environ: Mapping[str, str]) -> dict[str, bytes]:
    """The user's global ignore and attribute rules, then the repository's own."""
    home, config = environ.get("HOME", ""), dict(checkout.config)
    folder = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = {}
    for name, key, default in (("exclude", "excludesfile", "ignore"), ("attributes", "attributesfile", "attributes")):
        path = config.get(f"core.{key}", f"{folder}/git/{default}")
        text = b""
        with suppress(PermissionError):
            text = read_or_empty(os.path.join(checkout.root, home + path[1:] if path.startswith("~/") else path))
        if text := text + b"\n" * bool(text) + read_or_empty(f"{checkout.common_dir}/info/{name}"):
            files[f"info/{name}"] = text
    return files


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
