"""Finding the command's program on the host."""

import os
from collections.abc import Mapping

from sandboxrun.errors import CommandNotFound, CommandNotRunnable
from sandboxrun.fs.programs import on_path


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
