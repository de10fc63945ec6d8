"""Git on the user's own repositories, and on ours. Never point this at a .git that a run could write."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from sandboxrun.errors import HostError
from sandboxrun.fs.programs import trusted_program
from sandboxrun.fs.spawn import output_of

_PASSED = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_OFFLINE = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_INERT = ("core.fsmonitor=", "core.hooksPath=/dev/null", "core.splitIndex=false", "index.sparse=false")


class Git:
    """Git on one git folder. It runs no hook and fetches nothing."""

    def __init__(self, program: str, root: str, git_dir: str, environ: Mapping[str, str]) -> None:
        self.program, self.root, self.git_dir = program, root, git_dir
        self._environ = {name: environ[name] for name in _PASSED if name in environ} | _OFFLINE

    def git(self, *arguments: str, stdin: bytes = b"", codes: tuple[int, ...] = (0,), **variables: str) -> bytes:
        argv = [self.program, "-C", self.root, f"--git-dir={self.git_dir}", f"--work-tree={self.root}"]
        argv += [word for setting in _INERT if arguments[0] != "config" for word in ("-c", setting)]
        code, output, errors = output_of([*argv, *arguments], self._environ | variables, stdin)
        if code not in codes:
            cause = os.fsdecode(errors).strip().partition("\n")[0]
            raise HostError(f"git {arguments[0]} failed in {self.root}: {cause}", "see what `git status` says there")
        return output

    def lines(self, *arguments: str, given: Iterable[str] = (), **variables: str) -> list[str]:
        return os.fsdecode(self.git(*arguments, stdin=as_lines(given), codes=(0,), **variables)).split("\n")[:-1]

    def resolve(self, name: str) -> str | None:
        return self.git("rev-parse", "--quiet", "--verify", name, codes=(0, 1)).decode().strip() or None

    def descends(self, commit: str, ancestor: str) -> bool:
        return not self.lines("rev-list", "-1", ancestor, f"^{commit}")

    def contents(self, ids: Sequence[str]) -> list[bytes | None]:
        """None for an object that is not there."""
        if not ids:
            return []
        answer = io.BytesIO(self.git("cat-file", "--batch", stdin=as_lines(ids)))
        sizes = (answer.readline().split()[-1] for _ in ids)
        return [answer.read(int(size) + 1)[:-1] if size.isdigit() else None for size in sizes]


class Checkout(Git):
    """A working tree with its git folders: the repository's top, a submodule, or a clone inside."""

    def __init__(self, repo: str, path: str, git_dir: str, program: str, environ: Mapping[str, str]) -> None:
        super().__init__(program, os.path.join(repo, path).rstrip("/"), git_dir, environ)
        self.path = path  # from the repository's top
        self.common_dir = _pointer(f"{git_dir}/commondir", git_dir) or git_dir

    @property
    def object_format(self) -> str:
        return dict(self.config).get("extensions.objectformat", "sha1")

    @cached_property
    def stores(self) -> list[str]:
        """Its object folder, and those that it borrows from."""
        stores = [os.path.realpath(f"{self.common_dir}/objects")]
        for store in stores:
            lines = os.fsdecode(read_file(f"{store}/info/alternates")).splitlines()
            others = {os.path.realpath(os.path.join(store, line)) for line in lines if line and line[0] != "#"}
            stores += sorted(filter(os.path.isdir, others.difference(stores)))
        return stores

    @cached_property
    def config(self) -> list[tuple[str, str]]:
        """Every setting in force, in the order that git reads them."""
        entries = (entry.partition("\n") for entry in fields(self.git("config", "--list", "-z")))
        return [(key, value if has_value else "true") for key, has_value, value in entries]

    @cached_property
    def tracked(self) -> frozenset[str]:
        return frozenset(fields(self.git("ls-files", "-z")))

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths that the ignore rules match. Give a folder with a slash at its end."""
        question = os.fsencode("".join(f"./{path}\0" for path in paths))  # ./ keeps a leading colon from being magic
        answer = self.git("check-ignore", "--no-index", "--stdin", "-z", stdin=question, codes=(0, 1))
        return {path[2:].rstrip("/") for path in fields(answer)}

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


def fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def as_lines(lines: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(line + end for line in lines))


def read_file(path: str) -> bytes:
    """One of the host's; empty where there is none."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for parent in {os.path.dirname(name) for name in files}:
        os.makedirs(os.path.join(folder, parent), exist_ok=True)
    for name, content in files.items():
        with open(f"{folder}/{name}", "wb") as file:
            file.write(content)
