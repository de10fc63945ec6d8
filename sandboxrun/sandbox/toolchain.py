"""Showing the command's own install, wherever it lives, and nothing beside it."""

import os
from collections.abc import Iterator, Mapping

from sandboxrun.errors import CommandNotFound, CommandNotRunnable
from sandboxrun.fs.mounts import Bind, Link, Mount
from sandboxrun.fs.programs import on_path
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.root import SYSTEM


def find_command(name: str, environ: Mapping[str, str], cwd: str) -> str:
    if "/" not in name:
        for path in on_path(name, environ, cwd) if name else ():
            return os.path.abspath(path)
        hint = "there is no shell: use `-- sh -c '...'`" if " " in name else "install it, or add its folder to PATH"
        raise CommandNotFound(f"{name}: command not found", hint)
    path = os.path.abspath(os.path.join(cwd, name))
    if not os.path.exists(path):
        raise CommandNotFound(f"{name}: no such file", "check the path")
    if os.path.isdir(path) or not os.access(path, os.X_OK):
        raise CommandNotRunnable(
            f"{name}: not an executable file", "give it execute permission, or name its interpreter"
        )
    return path


def toolchain_mounts(command: str, environ: Mapping[str, str], repo: str) -> list[Mount]:
    programs = [command, *_interpreter(command, environ)]
    mounts = (mount for program in programs for mount in _install(program))
    return [mount for mount in mounts if not any(is_within(mount.target, shown) for shown in (*SYSTEM, repo))]


def _install(program: str) -> Iterator[Mount]:
    real = os.path.realpath(program)
    if real != program:
        yield Link(real, program)
    above, is_package, _ = real.partition("/node_modules/")
    install = f"{above}/node_modules" if is_package else real
    yield Bind(install, install)


def _interpreter(program: str, environ: Mapping[str, str]) -> Iterator[str]:
    with open(program, "rb") as file:
        line = file.readline(256)
    words = [word for word in os.fsdecode(line[2:]).split() if not word.startswith("-")] if line[:2] == b"#!" else []
    if len(words) > 1 and words[0].endswith("/env"):
        yield from list(on_path(words[1], environ))[:1]
    elif words and os.path.isabs(words[0]) and os.path.exists(words[0]):
        yield words[0]
