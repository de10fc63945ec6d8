"""Finding programs on the host."""

import os
from collections.abc import Iterator, Mapping


def on_path(name: str, environ: Mapping[str, str], cwd: str = "/") -> Iterator[str]:
    for folder in environ.get("PATH", os.defpath).split(":"):
        path = os.path.join(cwd, folder, name)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            yield path


def trusted_program(name: str, environ: Mapping[str, str], repo: str) -> str | None:
    """A program to run outside the sandbox. Never one from the repository, where a run could have put it."""
    for path in on_path(name, environ):
        places = (os.path.realpath(path), os.path.realpath(os.path.dirname(path)) + "/")
        if not any(place.startswith(repo + "/") for place in places):
            return path
    return None


def head(path: str, size: int) -> bytes:
    """The start of a regular file; nothing for anything else."""
    try:
        if not os.path.isfile(path):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return file.read(size) or b""
    except OSError:
        return b""


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and head(path, 4).startswith((b"#!", b"\x7fELF"))
