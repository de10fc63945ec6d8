"""The search for the installs behind the command, PATH and the repository's virtualenvs, and for package caches."""

import os
import re
from collections.abc import Iterable, Mapping
from os.path import basename, dirname, exists

from sandboxrun.fs.host import head, is_program, names_in, real_path_and_links
from sandboxrun.judge.builtin import VIRTUALENV_MARK
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system
from sandboxrun.secrets.files import USUAL_SECRETS, may_hold_credentials

NIX_STORE = "/nix/store"
GO_SETTINGS = "go.env"  # Go ships its defaults under this name, which looks like that of a secret
_CODE = frozenset({"bin", "sbin", "lib", "lib64", "libexec"})
_PREFIX = _CODE | {"include", "share"}
# Each key is a path that marks a kind of install. Its value is what that kind needs besides the usual folders.
_KINDS = {
    VIRTUALENV_MARK: {VIRTUALENV_MARK},
    "conda-meta": {"conda-meta", "condabin", "compiler_compat", "ssl", "go", f"{os.uname().machine}-conda-linux-gnu"},
    "Cellar": {"Cellar", "opt", "Homebrew", "etc"},
    "pkg/tool": {"pkg", "src", "api", "misc", GO_SETTINGS, "VERSION"},
    "lib/modules": {"conf", "jmods", "release"},
    "jre/lib": {"jre", "release"},
    "bin/m2.conf": {"boot"},
    "include/node": set(),
    "lib/node_modules": set(),
    "lib/rustlib": set(),
}
_MANAGER = _CODE | {"shims", "versions", "version", "installs", "plugins", "pyenv.d", "rbenv.d", "nodenv.d"}
_HEAD_BYTES = 4096
GO_MODULES, NPM_CACHE = "go/pkg/mod", ".npm/_cacache"
# Each key is a cache's default path in a home. Its value maps the variables that move it to the path below them.
# Build caches are left out: they hold what other projects embedded and printed.
_CACHES = {
    ".cache/pip": {"PIP_CACHE_DIR": "", "XDG_CACHE_HOME": "pip"},
    ".cache/uv": {"UV_CACHE_DIR": "", "XDG_CACHE_HOME": "uv"},
    NPM_CACHE: {"npm_config_cache": "_cacache", "NPM_CONFIG_CACHE": "_cacache"},
    ".npm/_npx": {"npm_config_cache": "_npx", "NPM_CONFIG_CACHE": "_npx"},
    ".cache/yarn": {"YARN_CACHE_FOLDER": "", "XDG_CACHE_HOME": "yarn"},
    ".cache/node/corepack": {"COREPACK_HOME": "", "XDG_CACHE_HOME": "node/corepack"},
    ".local/share/pnpm/store": {"PNPM_HOME": "store", "XDG_DATA_HOME": "pnpm/store"},
    GO_MODULES: {"GOMODCACHE": "", "GOPATH": "pkg/mod"},
    ".cargo/registry": {"CARGO_HOME": "registry"},
    ".m2/repository": {},
}


def show_toolchains(view: VisibleTools, command: str, environ: Mapping[str, str]) -> None:
    for entry in dict.fromkeys(environ.get("PATH", "").split(":")):
        # Windows drives are slow even to look at.
        if entry.startswith("/") and not view.is_on_windows(entry) and (folder := view.follow(entry)):
            _show_path_entry(view, folder)
    if real := view.follow(command):
        view.show(real)
        _show_named_program(view, command)
    for name in ("JAVA_HOME", "GOROOT"):
        if environ.get(name, "").startswith("/") and (prefix := view.follow(environ[name])):
            _show_prefix(view, prefix)
    if rustup := view.follow(os.path.join(view.home, environ.get("RUSTUP_HOME") or ".rustup")):
        # These are shown one by one, because rustup creates folders beside them.
        _show_all(view, (f"{rustup}/{name}" for name in ("toolchains", "settings.toml", "update-hashes")))
    data = os.path.join(view.home, environ.get("XDG_DATA_HOME") or ".local/share")
    if pythons := view.follow(os.path.join(data, environ.get("UV_PYTHON_INSTALL_DIR") or "uv/python")):
        _show_versions(view, pythons)


def show_base_interpreter(view: VisibleTools, virtualenv: str) -> None:
    """Show a virtualenv's Python, if it really is one. A run or a clone may have written the virtualenv."""
    homes = re.findall(rb"(?m)^home *= *(/[^\0\r\n]*)", head(f"{virtualenv}/{VIRTUALENV_MARK}", _HEAD_BYTES))
    for folder in (f"{virtualenv}/bin", *map(os.fsdecode, homes[:1])):
        for name in ("python", "python3"):
            real, links = real_path_and_links(f"{folder}/{name}")
            if real is None or view.is_off_limits(real):
                continue
            prefix = dirname(dirname(real))
            is_python = basename(real).startswith(("python", "pypy")) and head(real, 4) == b"\x7fELF"
            if is_python and (is_system(real) or _standard_libraries(prefix)):
                view.links.update(links)
                if not _show_prefix(view, prefix):
                    _show_all(view, [real, *_standard_libraries(prefix)])
                break


def find_caches(view: VisibleTools, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the host folder of each package cache, keyed by its path in the private home."""
    found = {}
    for place, moves in _CACHES.items():
        moved = (f"{environ[name].partition(':')[0]}/{rest}" for name, rest in moves.items() if environ.get(name))
        path = next(moved, f"{view.home}/{place}")
        if path.startswith("/") and os.path.isdir(path):
            real = view.follow(path)
            if real and view.may_show(real) and not is_system(real) and os.access(real, os.R_OK | os.X_OK):
                found[place] = real
                # Clones are kept with their remote's URL, which can hold a token.
                view.hidden.update(f"{real}/{name}" for name in names_in(real) if name.startswith("git-v"))
                view.hidden.update([f"{real}/cache/vcs"] if place == GO_MODULES else [])
    return found


def _show_path_entry(view: VisibleTools, folder: str) -> None:
    parent = dirname(folder)
    if is_system(folder):
        if folder.startswith("/usr/local/"):  # people put links here to what they have unpacked elsewhere
            for name in names_in(folder):
                if os.path.islink(path := f"{folder}/{name}") and not is_system(os.path.realpath(path)):
                    _show_named_program(view, path)
    elif basename(folder) == "shims" and (exists(f"{parent}/versions") or exists(f"{parent}/installs")):
        view.show(parent, _MANAGER.__contains__)
        _show_versions(view, f"{parent}/versions")
        for tool in names_in(f"{parent}/installs"):
            _show_versions(view, f"{parent}/installs/{tool}")
        _show_all(view, [f"{view.home}/.tool-versions"])
        for shim in names_in(folder)[:1]:  # the manager itself may be installed elsewhere
            _show_program(view, f"{folder}/{shim}")
    elif view.may_show(folder) and not _show_install(view, folder):
        _show_loose_programs(view, folder)


def _show_install(view: VisibleTools, folder: str) -> bool:
    """Show the install that a folder of programs is part of, if it is of a known kind."""
    if folder.startswith(NIX_STORE + "/"):
        view.show(NIX_STORE)
    elif "/node_modules/" in f"{folder}/":
        view.show(f"{folder}/".partition("/node_modules/")[0] + "/node_modules", bool)
    elif "/Cellar/" in folder:
        return _show_prefix(view, folder.partition("/Cellar/")[0])
    else:
        return basename(folder) in ("bin", "sbin", "condabin") and _show_prefix(view, dirname(folder))
    return True


def _show_prefix(view: VisibleTools, prefix: str) -> bool:
    if is_system(prefix) or ("prefix", prefix) in view.searched:
        return True
    kinds = [mark for mark in _KINDS if exists(f"{prefix}/{mark}")]
    if not view.may_show(prefix) or not (kinds or _standard_libraries(prefix)):
        return False
    view.searched.add(("prefix", prefix))
    view.show(prefix, _PREFIX.union(*(_KINDS[mark] for mark in kinds)).__contains__)
    view.hidden.update(f"{prefix}/bin/{name}" for name in names_in(f"{prefix}/bin") if may_hold_credentials(name))
    if "pkg/tool" in kinds:
        view.hidden.discard(f"{prefix}/{GO_SETTINGS}")
    if "conda-meta" in kinds:  # the environment's variables, and command lines with channel tokens
        view.hidden.update((f"{prefix}/conda-meta/state", f"{prefix}/conda-meta/history"))
    if "Cellar" in kinds:
        view.show(f"{prefix}/etc", lambda name: name.startswith(("openssl", "ca-certificates")))
    if VIRTUALENV_MARK in kinds:
        show_base_interpreter(view, prefix)
    return True


def _show_versions(view: VisibleTools, folder: str) -> None:
    """Show a version manager's folder and each install in it."""
    view.show(folder, bool)
    for name in names_in(folder):
        if prefix := view.follow(f"{folder}/{name}"):
            _show_prefix(view, prefix)


def _standard_libraries(prefix: str) -> list[str]:
    folders = (f"{prefix}/lib/{name}" for name in names_in(f"{prefix}/lib") if name.startswith(("python", "pypy")))
    return [folder for folder in folders if exists(f"{folder}/os.py")]


def _show_loose_programs(view: VisibleTools, folder: str) -> None:
    """Show only the programs in a folder such as ~/bin, which may hold anything else too."""
    programs = {name for name in names_in(folder) if is_program(f"{folder}/{name}")}
    view.show(folder, programs.__contains__)
    view.hidden.update(f"{folder}/{name}" for name in USUAL_SECRETS)  # the host may create them during the run
    for name in programs:
        path = f"{folder}/{name}"
        if real := view.follow(path) if os.path.islink(path) else path:
            _show_program(view, real)
    if folder == f"{view.home}/.local/bin":  # pip install --user
        lib = f"{view.home}/.local/lib"
        _show_all(view, (f"{lib}/{name}" for name in names_in(lib) if name.startswith("python")))
    elif basename(folder) == "pnpm":
        view.show(f"{folder}/global", bool)


def _show_named_program(view: VisibleTools, path: str) -> None:
    if is_program(path) and (real := view.follow(path)):
        if exists(f"{dirname(dirname(path))}/{VIRTUALENV_MARK}") and (folder := view.follow(dirname(path))):
            _show_install(view, folder)  # a virtualenv's interpreter is a link out of it
        _show_program(view, real)


def _show_program(view: VisibleTools, real: str) -> None:
    """Show a program with its install, its interpreter and, if it is a wrapper, the program that it execs."""
    if may_hold_credentials(basename(real)) or not view.is_new("program", real):
        return
    folder = dirname(real)
    if folder not in view.shown and not is_system(real) and not _show_install(view, folder):
        view.show(real)
    if basename(folder) == "bin" and view.is_new("libraries", folder) and view.may_show(dirname(folder)):
        _show_all(view, (f"{dirname(folder)}/{name}" for name in ("lib", "lib64", "libexec")))
    if (text := head(real, _HEAD_BYTES)).startswith(b"#!"):
        for path in re.findall(rb"""(?m)(?:\A#! *|^[ \t']*exec'? +["']?)((?:\$HOME|\$\{HOME\}|~)?/[^\s"'\0]+)""", text):
            start, _, rest = os.fsdecode(path).partition("/")
            _show_named_program(view, f"{view.home if start else ''}/{rest}")


def _show_all(view: VisibleTools, paths: Iterable[str]) -> None:
    for path in paths:
        if not os.path.islink(path):
            view.show(path, bool)
