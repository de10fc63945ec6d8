"""Profiles, which say what a toolchain needs in the sandbox. They come from profiles/ and the user's config folder."""

import marshal
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import PolicyError
from sandboxrun.fs import durable
from sandboxrun.fs.host import names_in
from sandboxrun.policy.document import read_document, suggest
from sandboxrun.policy.load import read_file
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.policy.values import Variable
from sandboxrun.repo.state import config_folder

PLACEHOLDERS = ("home", "repo", "tmp", "caches", "proxy_host", "proxy_port", "certificates", "java_trust_store")
_XDG = {".cache": ("XDG_CACHE_HOME",), ".config": ("XDG_CONFIG_HOME",), ".local/share": ("XDG_DATA_HOME",)}
_SHIPPED = f"{os.path.dirname(__file__)}/profiles"


def _check_relative(path: str) -> None:
    if {"", ".", "..", "~"} & set(path.split("/")) or "$" in path or "\\" in path:
        raise ValueError("write a plain relative path such as .cache/tool, with no ~/, variable or final slash")


def _check_exact(path: str) -> None:
    _check_relative(path)
    if "*" in path:
        raise ValueError("this key takes exact paths; list each one")


def _check_template(text: str) -> None:
    for name, end in re.findall(r"\$\{([^}]*)(\}?)", text):
        if not end:
            raise ValueError("a placeholder lacks its closing brace")
        if name not in PLACEHOLDERS:
            raise ValueError(f"${{{name}}} is not a placeholder; {suggest(name, list(PLACEHOLDERS))}")


def _check_toml(path: str) -> None:
    _check_relative(path)
    if not path.endswith(".toml"):
        raise ValueError("only TOML files can be copied in part; put another kind under `files` or `folders`")


Path = Annotated[str, _check_exact]
Paths = tuple[Annotated[str, _check_relative], ...]  # * stands for any part of one name
Template = Annotated[str, _check_template]


class Install(Struct, frozen=True, omit_defaults=True):
    folders: Paths = ()  # what it needs beside bin, lib and the like
    secrets: Paths = ()


class ReadOnlyCache(Struct, frozen=True, omit_defaults=True):
    """How to use a cache whose writes no overlay can absorb. It is shown read-only, below ${caches}."""

    folders: tuple[Path, ...] = ()  # only these parts of it, if any are listed
    env: dict[Variable, Template] = {}
    link: bool = False  # fill the private cache with a link to each file
    copy: tuple[str, ...] = ()  # the files that the tool rewrites, which are copied instead


class PackageCache(Struct, frozen=True, omit_defaults=True):
    secrets: Paths = ()
    named_in: tuple[Path, ...] = ()  # files of the repository that record where the cache is
    without_overlay: ReadOnlyCache | None = None


class ToolchainEnv(Struct, frozen=True, omit_defaults=True):
    pass_: tuple[Variable, ...] = field(default=(), name="pass")
    set: dict[Variable, Template] = {}
    prepend: dict[Variable, tuple[Template, ...]] = {}  # options that go before the user's own, which then win
    certificates: tuple[Variable, ...] = ()  # each names a file of CA certificates


class LandlockExtras(Struct, frozen=True, omit_defaults=True):
    """What a tool needs besides under Landlock, where a hidden file is not missing but cannot be opened."""

    files: dict[Path, Template] = {}
    prepend: dict[Variable, tuple[Template, ...]] = {}
    empty_above: tuple[Path, ...] = ()  # files that the tool looks for in every folder above the workspace


class Toolchain(Struct, frozen=True, omit_defaults=True):
    """One profile. Its paths are relative to the home folder, unless a comment says otherwise."""

    version: Literal[1]
    programs: tuple[Path, ...] = ()  # on PATH
    project_files: tuple[Path, ...] = ()  # at the top of the repository, or in the working folder
    installs: dict[Path, Install] = {}  # by the path that marks such an install, wherever it is
    install_variables: tuple[Variable, ...] = ()  # each names an install
    folders: Paths = ()
    versions: Paths = ()  # folders of installs
    etc: tuple[Path, ...] = ()  # below /etc
    caches: dict[Path, PackageCache] = {}
    secrets: Paths = ()
    moved_by: dict[Path, tuple[Variable, ...]] = {}
    settings: dict[Annotated[str, _check_toml], tuple[str, ...]] = {}  # files to copy, with only these keys
    files: dict[Path, Template] = {}
    env: ToolchainEnv = ToolchainEnv()
    landlock: LandlockExtras = LandlockExtras()


def load_toolchains(environ: Mapping[str, str], state: str) -> tuple[Toolchain, ...]:
    """Return every profile. They are parsed only when one has changed, and otherwise come from one cached file."""
    shipped, own = _files_in(_SHIPPED), _files_in(f"{config_folder(environ)}/toolchains")
    stamps = [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, (__file__, *shipped.values()))]
    key, cache = (stamps, {name: read_file(path) for name, path in own.items()}), f"{state}/toolchains.cache"
    with log.best_effort("use the cached toolchains", OSError, EOFError, ValueError, TypeError), open(cache, "rb") as f:
        cached_key, plain = marshal.loads(f.read())
        if cached_key == key:
            return msgspec.convert(plain, tuple[Toolchain, ...])
    found = {name: _read(path) for name, path in shipped.items()}
    for name, path in own.items():
        toolchain = _read(path)  # it replaces ours of the same name, but what that one hides stays hidden
        found[name] = _with_secrets_of(found[name], toolchain) if name in found else toolchain
    with log.best_effort("cache the toolchains"):
        durable.replace(cache, marshal.dumps((key, msgspec.to_builtins(list(found.values())))), sync=False)
    return tuple(found.values())


def locate(toolchain: Toolchain, place: str, home: str, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what exists of a path in a home: its usual place there, and where the user's variables have moved it."""
    top, moved = "", home
    for folder, names in (*_XDG.items(), *toolchain.moved_by.items()):
        if len(folder) >= len(top) and f"{place}/".startswith(f"{folder}/"):
            for name in reversed(names):
                if value := environ.get(name):
                    top, moved = folder, os.path.join(home, value.partition(":")[0])
    for path in matching(moved, [place[len(top) :].lstrip("/")]):
        yield (top + path[len(moved) :]).lstrip("/"), path


def matching(folder: str, patterns: Iterable[str]) -> Iterator[str]:
    """Yield the paths below a folder that exist and match a pattern, in which * stands for any part of one name."""
    for pattern in patterns:
        if "*" not in pattern:
            if os.access(path := f"{folder}/{pattern}" if pattern else folder, os.F_OK):
                yield path
            continue
        above = pattern[: pattern.rfind("/", 0, pattern.index("*")) + 1]
        wanted, _, rest = pattern[len(above) :].partition("/")
        for name in names_in(f"{folder}/{above}"):
            if matches_wildcards(wanted, name):
                yield from matching(f"{folder}/{above}{name}", [rest])


def secret_paths(toolchains: Iterable[Toolchain], home: str, environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the real path of each secret that the profiles name, both where it was moved to and at its usual place."""
    for toolchain in toolchains:
        yield from map(os.path.realpath, matching(home, toolchain.secrets))
        if any(name in environ for names in (*_XDG.values(), *toolchain.moved_by.values()) for name in names):
            for place in toolchain.secrets:
                yield from (os.path.realpath(path) for _, path in locate(toolchain, place, home, environ))


def expand(template: str, values: Mapping[str, str]) -> str | None:
    """Fill in the placeholders. Return None if this run has no value for one of them."""
    start, *parts = template.split("${")
    for part in parts:
        name, _, rest = part.partition("}")
        if name not in values:
            return None
        start += values[name] + rest
    return start


def _files_in(folder: str) -> dict[str, str]:
    names = sorted(name for name in names_in(folder) if not name.startswith("."))
    if misnamed := [name for name in names if name.endswith(".yml")]:
        raise PolicyError(f"{folder}/{misnamed[0]} would not be read", "rename it so that it ends in .yaml")
    return {name: f"{folder}/{name}" for name in names if name.endswith(".yaml")}


def _read(path: str) -> Toolchain:
    toolchain: Toolchain = read_document(read_file(path), path, Toolchain)[0]
    return toolchain


def _with_secrets_of(old: Toolchain, new: Toolchain) -> Toolchain:
    caches = {
        path: replace(cache, secrets=cache.secrets + old.caches.get(path, PackageCache()).secrets)
        for path, cache in new.caches.items()
    }
    installs = {
        mark: replace(install, secrets=install.secrets + old.installs.get(mark, Install()).secrets)
        for mark, install in new.installs.items()
    }
    secrets, moved_by = old.secrets + new.secrets, old.moved_by | new.moved_by
    return replace(new, secrets=secrets, moved_by=moved_by, caches=caches, installs=installs)
