"""Starting a program of the user's on the host, so that no file which a run may have written can influence it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from sandboxrun.errors import HostError
from sandboxrun.fs.host import head, resolve_on_host
from sandboxrun.fs.paths import is_within
from sandboxrun.repo.state import home_folder

_MAX_SHEBANG_BYTES = len("#!") + 256


def host_environment(environ: Mapping[str, str], repo: str) -> dict[str, str]:
    """Return the environment without the entries of PATH, PYTHONPATH and the like that lead into the repository."""
    cleaned = {}
    for name, value in environ.items():
        if kept := [part for part in value.split(":") if not _passes_through(part, repo)]:
            cleaned[name] = ":".join(kept)
    folders = cleaned.get("PATH", os.defpath).split(":")
    return cleaned | {"PATH": ":".join(filter(os.path.isabs, folders)) or os.defpath}


def checked_argv(argv: Sequence[str], environ: Mapping[str, str], repo: str) -> list[str]:
    """Return the command with its program's full path. Raise if it uses the repository. Pass a `host_environment`."""
    home = home_folder(environ)
    name, *arguments = (home + word[1:] if word.startswith("~/") else word for word in argv)
    program = shutil.which(name, path=environ["PATH"])
    if not program:
        raise HostError(f"{name} is not a program outside the repository")
    shebang = re.match(rb"#!(.*\n?)", head(program, _MAX_SHEBANG_BYTES))
    interpreter = os.fsdecode(shebang[1]).replace("\0", "") if shebang else ""
    if any(_mentions(word, repo, home) for word in (program, interpreter, *arguments)):
        raise HostError("it names a file in the repository, which a run could have written; move that outside")
    return [program, *arguments]


def _passes_through(path: str, repo: str) -> bool:
    """Tell whether resolving the path from `/` enters the repository at any step, where a run could redirect it."""
    return any(is_within(f"/{step}", repo) for step in resolve_on_host(path).visited)


def _mentions(text: str, repo: str, home: str) -> bool:
    """Tell whether the text names a path in the repository, even inside `--file=PATH` or a shell script."""
    text = re.sub(r"~(?=/)|\$HOME\b|\$\{HOME\}", lambda _: home, text)
    words = {text, *re.split(r"""[\s=:;,|&<>()`'"]+""", text)}
    words |= {word[2:] for word in words if word.startswith("-")}
    return f"{repo}/" in text or any(_passes_through(word, repo) for word in words)
