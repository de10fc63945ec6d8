"""Naming the `mounts` line for programs that the host has and the sandbox lacks."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from os.path import basename, dirname

from sandboxrun.fs.programs import head, is_program
from sandboxrun.sandbox.toolchains.view import View, is_credential, is_system, resolve

_MAX_PATHS, _MAX_NAMED = 1000, 3


def mounts_hint(view: View, failed: Iterable[str]) -> str | None:
    """`failed` are absolute paths that could not be started inside. The command chose them, so they are hostile."""
    paths = [path for path in dict.fromkeys(failed) if path.startswith("/") and "\0" not in path][:_MAX_PATHS]
    absent = list(dict.fromkeys(program for path in paths for program in _absent(view, path)))[:_MAX_NAMED]
    if not absent:
        return None
    needed = dict.fromkeys(_install(view, program) for program in absent)
    listed = ", ".join(json.dumps(re.sub(f"^{re.escape(view.home)}/", "~/", path)) for path in needed)
    return (
        f"not in the sandbox: {', '.join(absent)}. If the command should have it, add to the policy: mounts: [{listed}]"
    )


def _absent(view: View, path: str) -> Iterator[str]:
    real, links = resolve(path)
    if real and view.is_off_limits(real) and (line := re.match(rb"#! *(/[^\s\0]+)", head(real, 256))):
        real, links = resolve(os.fsdecode(line[1]))  # a script of the repository lacks its interpreter
    if real and is_program(real):
        for step in (real, *filter(os.path.isfile, links)):
            if view.may_show(step) and not (
                is_system(step) or step.startswith("/etc/") or is_credential(basename(step))
            ):
                yield step


def _install(view: View, program: str) -> str:
    """The narrowest path that is likely to be enough."""
    folder = dirname(program)
    prefix = dirname(folder)
    is_prefix = basename(folder) == "bin" and os.path.isdir(f"{prefix}/lib")
    return prefix if is_prefix and view.may_show(prefix) else program
