"""Which path to mount for something that the command lacks. The command may have chosen it, so it is distrusted."""

import os
import re
from collections.abc import Iterable, Iterator
from os.path import basename, dirname

from sandboxrun.fs.host import head, is_program, real_path_and_links
from sandboxrun.fs.paths import is_within
from sandboxrun.policy.hints import grant_hint
from sandboxrun.sandbox.toolchains.credentials import holds_credentials
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system
from sandboxrun.secrets.files import may_hold_credentials

_MAX_PATHS, _MAX_NAMED = 1000, 3


def missing_programs_hint(view: VisibleTools, failed: Iterable[str]) -> str | None:
    paths = [path for path in dict.fromkeys(failed) if path.startswith("/") and "\0" not in path][:_MAX_PATHS]
    absent = list(dict.fromkeys(program for path in paths for program in _missing_programs(view, path)))[:_MAX_NAMED]
    if not absent:
        return None
    needed = dict.fromkeys(path for program in absent for path in _paths_to_mount(view, program))
    hints = (grant_hint("mount", path, view.policy_file) for path in needed)
    return f"not in the sandbox: {', '.join(absent)}; {'; and '.join(hints)}"


def linked_packages_hint(view: VisibleTools, real: str) -> str:
    problem = f"node_modules links to {real}, which is not in the sandbox"
    if basename(real) == "node_modules" and _may_offer(view, real):
        return f"{problem}; {grant_hint('mount', real, view.policy_file)}"
    return f"{problem} and may hold secrets; install the packages in this checkout instead"


def _missing_programs(view: VisibleTools, path: str) -> Iterator[str]:
    real, links = real_path_and_links(path)
    if real and view.is_off_limits(real) and (line := re.match(rb"#! *(/[^\s\0]+)", head(real, 256))):
        real, links = real_path_and_links(os.fsdecode(line[1]))  # a script of the repository lacks its interpreter
    if real and is_program(real) and not may_hold_credentials(basename(real)) and not _is_private(view, real):
        for step in (real, *filter(os.path.isfile, links)):
            if not (is_system(step) or step.startswith("/etc/")) and _may_offer(view, step):
                yield step


def _paths_to_mount(view: VisibleTools, program: str) -> list[str]:
    """Return the narrowest paths that are likely to be enough to run the program."""
    folder = dirname(program)
    prefix = dirname(folder)
    if basename(folder) != "bin" or not os.path.isdir(f"{prefix}/lib") or not view.may_show(prefix):
        return [program]
    if _may_offer(view, prefix):
        return [prefix]
    return [program, *[f"{prefix}/lib"] * _may_offer(view, os.path.realpath(f"{prefix}/lib"))]


def _may_offer(view: VisibleTools, path: str) -> bool:
    if not view.may_show(path) or _is_private(view, path) or may_hold_credentials(basename(path)):
        return False
    return not (os.path.isdir(path) and holds_credentials(view, path))


def _is_private(view: VisibleTools, path: str) -> bool:
    return any(is_within(path, each) or is_within(each, path) for each in (*view.private, view.config))
