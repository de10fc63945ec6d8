"""Questions to the user's own repositories. Never point this at a .git that a run could write."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from functools import cached_property

from sandboxrun.errors import HostError
from sandboxrun.fs.programs import trusted_program

_PASSED = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


class Checkout:
    """A working tree with its git folders: the repository's top, a submodule, or a clone inside."""

    def __init__(self, repo: str, path: str, git_dir: str, program: str, environ: Mapping[str, str]) -> None:
        self.path = path  # from the repository's top
        self.root = os.path.join(repo, path).rstrip("/")
        self.git_dir = git_dir
        self.common_dir = _pointer(f"{git_dir}/commondir", git_dir) or git_dir
        self._program = program
        self._environ = {name: environ[name] for name in _PASSED if name in environ} | {"GIT_OPTIONAL_LOCKS": "0"}

    def git(self, *arguments: str, stdin: bytes = b"", codes: tuple[int, ...] = (0,)) -> bytes:
        argv = [self._program, f"--git-dir={self.git_dir}", f"--work-tree={self.root}", "-c", "core.fsmonitor="]
        done = subprocess.run(
            [*argv, *arguments], input=stdin, capture_output=True, cwd=self.root, env=self._environ, check=False
        )
        if done.returncode not in codes:
            cause = os.fsdecode(done.stderr).strip().partition("\n")[0]
            raise HostError(f"git {arguments[0]} failed in {self.root}: {cause}", "see what `git status` says there")
        return done.stdout

    @cached_property
    def config(self) -> list[tuple[str, str]]:
        """Every setting in force, in the order that git reads them."""
        entries = (entry.partition("\n") for entry in _split(self.git("config", "--list", "-z")))
        return [(key, value if has_value else "true") for key, has_value, value in entries]

    @cached_property
    def tracked(self) -> frozenset[str]:
        return frozenset(_split(self.git("ls-files", "-z")))

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths that the ignore rules match. Give a folder with a slash at its end."""
        question = os.fsencode("".join(f"./{path}\0" for path in paths))  # ./ keeps a leading colon from being magic
        answer = self.git("check-ignore", "--no-index", "--stdin", "-z", stdin=question, codes=(0, 1))
        return {path[2:].rstrip("/") for path in _split(answer)}

    def run_by_host(self) -> set[str]:
        """Real paths that git takes hooks or settings from."""
        places = [f"{self.common_dir}/hooks"]
        for key, value in self.config:
            path = self._environ.get("HOME", "") + value[1:] if value.startswith("~/") else value
            if key == "core.hookspath" and value:
                places.append(os.path.join(self.root, path))
            elif key.startswith("include") and key.endswith(".path"):
                places.append(os.path.join(self.common_dir, path))
        if os.path.isdir(places[0]):
            places += [entry.path for entry in os.scandir(places[0]) if entry.is_symlink()]
        return {os.path.realpath(place) for place in places}


def open_checkouts(repo: str, paths: Iterable[str], environ: Mapping[str, str]) -> list[Checkout]:
    """Those of the folders whose .git is a repository. None at all on a machine without git."""
    program = trusted_program("git", environ, repo)
    checkouts = []
    for path in paths if program else ():
        dot_git = os.path.join(repo, path, ".git")
        git_dir = os.path.realpath(dot_git) if os.path.isdir(dot_git) else _pointer(dot_git, os.path.dirname(dot_git))
        if program and git_dir and os.path.exists(f"{git_dir}/HEAD"):
            checkouts.append(Checkout(repo, path, git_dir, program, environ))
    return checkouts


def _pointer(file: str, base: str) -> str | None:
    try:
        with open(file, "rb") as pointer:
            text = os.fsdecode(pointer.readline(4096))
    except OSError:
        return None
    return os.path.realpath(os.path.join(base, text.removeprefix("gitdir: ").rstrip("\r\n\0")))


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
