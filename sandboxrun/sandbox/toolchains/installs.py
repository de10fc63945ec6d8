"""The search for the installs behind the command, PATH, the repository's virtualenvs and profiles, and for caches."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import basename, dirname, exists

from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs.host import head, is_program, names_in, real_path_and_links
from sandboxrun.judge.builtin import VIRTUALENV_MARK
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.sandbox.toolchains.profile import PackageCache, Toolchain, locate, matching
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system
from sandboxrun.secrets.files import USUAL_SECRETS, may_hold_credentials
lazy from sandboxrun.sandbox.toolchains.candidates import is_script_with_credentials

NIX_STORE = "/nix/store"
_CODE = frozenset({"bin", "sbin", "lib", "lib64", "libexec"})
_PREFIX = _CODE | {"include", "share"}
_MANAGER = _CODE | {"shims", "versions", "version", "installs", "plugins", "pyenv.d", "rbenv.d", "nodenv.d"}
_HEAD_BYTES = 4096


class HostCache(Struct, frozen=True):
    place: str  # in the private home
    real: str
    rules: PackageCache
    toolchain: Toolchain


def show_toolchains(view: VisibleTools, command: str, environ: Mapping[str, str]) -> None:
    if real := view.follow(command):
        view.show(real)
    for entry in dict.fromkeys(environ.get("PATH", "").split(":")):
        # Windows drives are slow even to look at.
        if entry.startswith("/") and not view.is_on_windows(entry) and (folder := view.follow(entry)):
            _show_path_entry(view, folder)
    if real:
        _show_named_program(view, command)
    for name in (name for toolchain in view.toolchains for name in toolchain.install_variables):
        if environ.get(name, "").startswith("/") and (prefix := view.follow(environ[name])):
            _show_prefix(view, prefix)


def show_profile_folders(view: VisibleTools, environ: Mapping[str, str]) -> dict[str, str]:
    """Show the folders that profiles name. Return those that variables have moved, by their usual place in a home."""
    moved = {}
    for toolchain in view.toolchains:
        for pattern in (*toolchain.folders, *toolchain.versions):
            for place, path in locate(toolchain, pattern, view.home, environ):
                if not (real := view.follow(path)):
                    continue
                if pattern in toolchain.versions:
                    _show_versions(view, real)
                elif not os.path.islink(path) or not may_hold_credentials(basename(real)):
                    view.show(real, bool)
                if real in view.shown and path != f"{view.home}/{place}":
                    moved[place] = real
    return moved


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


def find_caches(view: VisibleTools, environ: Mapping[str, str]) -> Iterator[HostCache]:
    for toolchain in view.toolchains:
        for place, rules in toolchain.caches.items():
            for _, path in locate(toolchain, place, view.home, environ):
                real = view.follow(path) if os.path.isdir(path) else None
                if real and view.may_show(real) and not is_system(real) and os.access(real, os.R_OK | os.X_OK):
                    _hide(view, real, rules.secrets)
                    yield HostCache(place, real, rules, toolchain)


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
    elif parent in view.shown:
        _show_linked_programs(view, folder)


def _show_linked_programs(view: VisibleTools, folder: str) -> None:
    """Show what an install's programs link to. Were a link to dangle, a later folder on PATH would silently win."""
    prefix = dirname(folder)
    with log.best_effort(f"list {folder}"), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and "/" in (text := os.readlink(entry.path)):
                top = f"{prefix}/{text.split('/')[1]}"
                if not text.startswith("../") or text.startswith("../../") or top in view.hidden:
                    _show_named_program(view, entry.path)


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
    """Show the code of an install, and tell whether the folder is one."""
    if is_system(prefix) or ("prefix", prefix) in view.searched:
        return True
    installs = (each for toolchain in view.toolchains for each in toolchain.installs.items())
    kinds = {mark: install for mark, install in installs if exists(f"{prefix}/{mark}")}
    if not view.may_show(prefix) or not (kinds or _standard_libraries(prefix)):
        return False
    view.searched.add(("prefix", prefix))
    needed = [name for install in kinds.values() for name in install.folders]
    view.show(prefix, lambda name: name in _PREFIX or any(matches_wildcards(each, name) for each in needed))
    _show_all(view, matching(prefix, (name for name in needed if "/" in name)))
    view.hidden.update(f"{prefix}/bin/{name}" for name in names_in(f"{prefix}/bin") if may_hold_credentials(name))
    view.hidden.difference_update(f"{prefix}/{name}" for name in needed)  # such as go.env, which looks like a secret
    for install in kinds.values():
        _hide(view, prefix, install.secrets)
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
    programs -= {name for name in programs if _is_withheld(view, f"{folder}/{name}")}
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
        if _is_withheld(view, real):
            return
        view.show(real)
    if basename(folder) == "bin" and view.is_new("libraries", folder) and view.may_show(dirname(folder)):
        _show_all(view, (f"{dirname(folder)}/{name}" for name in ("lib", "lib64", "libexec")))
    if (text := head(real, _HEAD_BYTES)).startswith(b"#!"):
        for path in re.findall(rb"""(?m)(?:\A#! *|^[ \t']*exec'? +["']?)((?:\$HOME|\$\{HOME\}|~)?/[^\s"'\0]+)""", text):
            start, _, rest = os.fsdecode(path).partition("/")
            _show_named_program(view, f"{view.home if start else ''}/{rest}")


def _is_withheld(view: VisibleTools, program: str) -> bool:
    """Tell whether a script stays hidden for a credential in it. The command itself has been shown already."""
    is_withheld = is_script_with_credentials(program) and os.path.realpath(program) not in view.shown
    if is_withheld:
        log.debug(f"hid {program}, which holds a credential")
    return is_withheld


def _show_all(view: VisibleTools, paths: Iterable[str]) -> None:
    for path in paths:
        if not os.path.islink(path):
            view.show(path, bool)


def _hide(view: VisibleTools, folder: str, patterns: Sequence[str]) -> None:
    """Hide what matches below a folder. A plain path is hidden even if the host creates it only during the run."""
    view.hidden.update((f"{folder}/{name}" for name in patterns if "*" not in name), matching(folder, patterns))
