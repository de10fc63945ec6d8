"""The short list of the user's git settings that the command gets, with no credential in it."""

import os
import re
from collections.abc import Iterator, Mapping

from sandboxrun import log
from sandboxrun.git.lfs import LFS_SETTINGS, uses_lfs
from sandboxrun.repo.git import Checkout, read_or_empty

_COPIED = (
    "user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email", "init.defaultbranch",
    "extensions.objectformat", "pull.rebase", "pull.ff", "core.repositoryformatversion", "core.filemode", "core.eol",
    "core.symlinks", "core.ignorecase", "core.autocrlf", "core.sparsecheckout", "core.sparsecheckoutcone",
    "submodule.active", "submodule.ignore", "status.showuntrackedfiles",
)  # fmt: skip
_COPIED_IN_SUBSECTION = r"branch\..*\.merge|remote\.[^:]*\.fetch|submodule\.[^:]*\.(active|ignore)"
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


def without_credentials(address: str) -> str:
    """Remove the credentials from a remote's address. A remote helper's can be any command line, so it gives ""."""
    if re.match(r"[\w+.-]+::", address):
        return ""
    scheme, separator, rest = address.rpartition("://")
    login, at, place = rest.rpartition("@")
    is_account = at and ":" not in login and (not separator or "ssh" in scheme)
    if separator and (re.search("[?#]", login) or not re.fullmatch(r"[\w+.-]+", scheme)):
        return ""
    return scheme + separator + (login + at if is_account else "") + re.split("[?#]", place)[0]


def rule_files(checkout: Checkout, environ: Mapping[str, str]) -> dict[str, bytes]:
    """Return the ignore and attribute files for a scratch .git: the user's global rules, then the repository's."""
    home, config = environ.get("HOME", ""), dict(checkout.config)
    folder = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = {}
    for name, key, default in (("exclude", "excludesfile", "ignore"), ("attributes", "attributesfile", "attributes")):
        path = config.get(f"core.{key}", f"{folder}/git/{default}")
        text = b""
        with log.best_effort(f"read core.{key}", PermissionError):
            text = read_or_empty(checkout.configured_path(path))
        own = read_or_empty(f"{checkout.common_dir}/info/{name}")
        files[f"info/{name}"] = text + b"\n" + own if text else own
    return files


def _settings(checkout: Checkout, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if author := environ.get("GIT_AUTHOR_NAME"):  # the last value wins, so these two only fill a gap
        yield "user.name", author
    if email := environ.get("GIT_AUTHOR_EMAIL") or environ.get("EMAIL"):
        yield "user.email", email
    for key, value in checkout.config:
        if key in _COPIED or re.fullmatch(_COPIED_IN_SUBSECTION, key):
            yield key, value
        elif re.fullmatch(_ADDRESSES, key) and (address := without_credentials(value)):
            yield key, address
    for key in ("author.name", "author.email", "committer.name", "committer.email"):
        if given := environ.get("GIT_" + key.upper().replace(".", "_")):
            yield key, given
    if uses_lfs(checkout):
        yield from LFS_SETTINGS.items()
    yield from _FIXED


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
