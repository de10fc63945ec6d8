"""A command sink runs on the host, so nothing that a run could have written may take part in it."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence

from sandboxrun.errors import HostError
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import is_within

TIMEOUT_SECONDS = 30
_MAX_LINKS = 40


def passes_through(path: str, repo: str) -> bool:
    """Whether resolving it from `/` enters the repository at any step, where a run could redirect it."""
    here, pending, links = "/", path.split("/"), 0
    while pending and links <= _MAX_LINKS:
        here = os.path.normpath(os.path.join(here, pending.pop(0)))
        if is_within(here, repo):
            return True
        if os.path.islink(here):
            target, links = os.readlink(here), links + 1
            here, pending = "/" if target.startswith("/") else os.path.dirname(here), target.split("/") + pending
    return False


def _mentions(text: str, repo: str, home: str) -> bool:
    """Also inside `--file=PATH`, or a shell's script."""
    text = re.sub(r"~(?=/)|\$HOME\b|\$\{HOME\}", lambda _: home, text)
    words = {text, *re.split(r"""[\s=:;,|&<>()`'"]+""", text)}
    words |= {word[2:] for word in words if word.startswith("-")}
    return f"{repo}/" in text or any(passes_through(word, repo) for word in words)


def host_environment(environ: Mapping[str, str], repo: str) -> dict[str, str]:
    """Without the entries of PATH, PYTHONPATH and the like that lead into the repository."""
    cleaned = {}
    for name, value in environ.items():
        if kept := [part for part in value.split(":") if not passes_through(part, repo)]:
            cleaned[name] = ":".join(kept)
    folders = cleaned.get("PATH", os.defpath).split(":")
    return cleaned | {"PATH": ":".join(filter(os.path.isabs, folders)) or os.defpath}


def vetted(argv: Sequence[str], environ: Mapping[str, str], repo: str) -> list[str]:
    """With the program's whole path. `environ` is the host environment."""
    home = home_folder(environ)
    name, *arguments = (home + word[1:] if word.startswith("~/") else word for word in argv)
    program = shutil.which(name, path=environ["PATH"])
    if not program:
        raise HostError(f"{name} is not a program outside the repository")
    if any(_mentions(word, repo, home) for word in (program, _interpreter(program), *arguments)):
        raise HostError("it names a file in the repository, which a run could have written; move that outside")
    return [program, *arguments]


def _interpreter(program: str) -> str:
    try:
        with open(program, "rb") as file:
            return os.fsdecode(file.readline(256)).replace("\0", "") if file.read(2) == b"#!" else ""
    except OSError:
        return ""


def run_command(argv: Sequence[str], environ: Mapping[str, str], repo: str, line: bytes) -> None:
    environ, null = host_environment(environ, repo), subprocess.DEVNULL
    argv = vetted(argv, environ, repo)
    try:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=null, stderr=null, cwd="/", env=environ, start_new_session=True
        )
    except OSError as error:
        raise HostError(f"it cannot be started: {error.strerror}") from None
    with process:
        try:
            process.communicate(line, TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise HostError(f"it did not end within {TIMEOUT_SECONDS}s") from None
    if process.returncode:
        raise HostError(f"it exited with {process.returncode}")
