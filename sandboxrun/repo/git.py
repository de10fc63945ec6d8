"""The one way to run git, on the user's repositories and on ours. Never point it at a .git that a run could write."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs.host import trusted_program
from sandboxrun.fs.paths import is_within
from sandboxrun.linux.libc import memory_file
from sandboxrun.linux.process import output_of
from sandboxrun.repo.settings import Setting, named_scripts, overrides, trusted_search_path, unsafe_filters
from sandboxrun.threads import start_thread

_PASSED_VARIABLES = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_OFFLINE = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_SAFE_SETTINGS = ("core.fsmonitor=", "core.hooksPath=/dev/null", "core.splitIndex=false", "index.sparse=false")
# These commands run no filter and fire no hook, so they need not wait for the user's settings to be read.
_INERT = ("config", "ls-files", "check-ignore", "check-attr", "rev-parse", "rev-list", "symbolic-ref", "for-each-ref")
_CHUNK_BYTES = 1 << 21
LITERAL_PATHS = {"GIT_LITERAL_PATHSPECS": "1"}
MAX_PATHSPECS = 200  # git tries each one on each path, so with more it is quicker to ask about all paths


class GitError(HostError):
    def __init__(self, command: str, root: str, cause: str) -> None:
        super().__init__(f"git {command} failed in {root}: {cause}", "see what `git status` says there")
        self.cause = cause


class Git:
    """A runner of git commands on one git folder. It runs no hook and fetches nothing."""

    def __init__(
        self, program: str, root: str, git_dir: str, environ: Mapping[str, str], object_format: str = "sha1"
    ) -> None:
        self.program, self.root, self.git_dir, self._object_format = program, root, git_dir, object_format
        self._environ = {name: environ[name] for name in _PASSED_VARIABLES if name in environ} | _OFFLINE

    def git(
        self,
        *arguments: str,
        stdin: bytes = b"",
        stdout: int | None = None,
        codes: tuple[int, ...] = (0,),
        variables: Mapping[str, str] | None = None,
    ) -> bytes:
        """Run one git command and return its output. An exit code that is not among `codes` is an error."""
        argv = [self.program, "-C", self.root, f"--git-dir={self.git_dir}", f"--work-tree={self.root}"]
        if arguments[0] != "config":  # it must list the user's settings, not ours
            for setting in _SAFE_SETTINGS:
                argv += ["-c", setting]
        log.debug(f"running git {arguments[0]} in {self.root}")
        environ = {**self._environ, **(variables or {})}
        is_inert = arguments[0] in _INERT or (arguments[0] == "cat-file" and arguments[1].startswith("--batch"))
        for number, (key, value) in enumerate(() if is_inert else self._overrides().items()):
            argv.append(f"--config-env={key}=SANDBOXRUN_SETTING_{number}")  # unlike -c, this takes a key with a =
            environ[f"SANDBOXRUN_SETTING_{number}"] = value
        code, output, errors = output_of([*argv, *arguments], environ, stdin, stdout)
        if code not in codes:
            raise GitError(arguments[0], self.root, os.fsdecode(errors).strip().partition("\n")[0])
        return output

    def _overrides(self) -> dict[str, str]:
        return {}

    @property
    def object_format(self) -> str:
        return self._object_format

    def lines(self, *arguments: str, given: Iterable[str] = (), **variables: str) -> list[str]:
        output = self.git(*arguments, stdin=as_lines(given), variables=variables)
        return os.fsdecode(output).split("\n")[:-1]

    def records(
        self, *arguments: str, given: Iterable[str] = (), size: int = 1, variables: Mapping[str, str] | None = None
    ) -> Iterator[list[str]]:
        """Yield the fields of a long output of `-z`, some at a time, without parting a record of `size` fields.

        Whatever follows the last whole record comes at the end, by itself.
        """
        with memory_file() as output:
            self.git(*arguments, stdin=as_lines(given), stdout=output.fileno(), variables=variables)
            output.seek(0)
            rest = b""
            while chunk := output.read(_CHUNK_BYTES):
                data = rest + chunk
                count = data.count(b"\0")
                rest = data.split(b"\0", count - count % size)[-1]
                yield fields(data[: len(data) - len(rest)])
            if rest:
                yield os.fsdecode(rest).split("\0")

    def resolve(self, name: str) -> str | None:
        return self.git("rev-parse", "--quiet", "--verify", name, codes=(0, 1)).decode().strip() or None

    def descends(self, commit: str, ancestor: str) -> bool:
        return not self.lines("rev-list", "-1", ancestor, f"^{commit}")

    def sizes(self, ids: Iterable[str]) -> dict[str, int]:
        """Return the size of each object that is present."""
        asked = list(ids)
        try:
            answers = self.lines("cat-file", "--batch-check=%(objectsize)", "--buffer", given=asked) if asked else []
        except GitError:  # a partial clone gives up at an object that it has yet to fetch
            return {} if len(asked) == 1 else self.sizes(asked[::2]) | self.sizes(asked[1::2])
        return {id_: int(answer) for id_, answer in zip(asked, answers, strict=True) if answer.isdigit()}

    def contents(self, ids: Sequence[str]) -> list[bytes | None]:
        """Return the content of each object, or None for one that is missing."""
        if not ids:
            return []
        answer = io.BytesIO(self.git("cat-file", "--batch", stdin=as_lines(ids)))
        sizes = (answer.readline().split()[-1] for _ in ids)
        return [answer.read(int(size) + 1)[:-1] if size.isdigit() else None for size in sizes]


class Checkout(Git):
    """A working tree with its git folders: the repository's top, a submodule, or a clone inside."""

    def __init__(self, repo: str, path: str, git_dir: str, program: str, environ: Mapping[str, str]) -> None:
        super().__init__(program, os.path.join(repo, path).rstrip("/"), git_dir, environ)
        self.path = path  # relative to the repository's top
        self.common_dir = _pointer(f"{git_dir}/commondir", git_dir) or git_dir
        self.ignoring: Git = self  # the one whose working tree has the .gitignore files that count
        self._repo, self._user_environ = repo, environ
        # The second variable keeps a filter such as `python -m tool` from importing the repository's files.
        self._environ |= {"PATH": trusted_search_path(environ.get("PATH", ""), repo), "PYTHONSAFEPATH": "1"}

    def _overrides(self) -> dict[str, str]:
        return overrides(self._settings, self.unsafe_filters())

    def unsafe_filters(self) -> set[str]:
        """Return the keys of the filter commands that we never run. A landing can change them, so none is cached."""
        return unsafe_filters(self._settings, self.root, self._repo, self._user_environ)

    @property
    def hooks_folder(self) -> str:
        path = dict(self.config).get("core.hookspath") or f"{self.common_dir}/hooks"
        return self.configured_path(path)

    def configured_path(self, value: str, base: str = "") -> str:
        """Return the file that a setting names. A relative path starts at `base`, or else at the checkout's top."""
        path = self._environ.get("HOME", "") + value[1:] if value.startswith("~/") else value
        return os.path.join(base or self.root, path)

    @property
    def object_format(self) -> str:
        return dict(self.config).get("extensions.objectformat", "sha1")

    @property
    def has_ref_files(self) -> bool:
        """Whether the references are stored as plain files, and not in a reftable."""
        return dict(self.config).get("extensions.refstorage", "files") == "files"

    @cached_property
    def stores(self) -> list[str]:
        """The checkout's own object folder, followed by its alternates."""
        stores = [os.path.realpath(f"{self.common_dir}/objects")]
        for store in stores:
            lines = os.fsdecode(read_or_empty(f"{store}/info/alternates")).splitlines()
            others = {os.path.realpath(os.path.join(store, line)) for line in lines if line and line[0] != "#"}
            stores += sorted(filter(os.path.isdir, others.difference(stores)))
        return stores

    def prefetch_config(self) -> None:
        """Read the settings on another thread. If that fails, whoever needs them tries again and gets the error."""

        def read() -> None:
            with suppress(HostError, OSError):
                _ = self.config

        start_thread("git config", read)

    @cached_property
    def config(self) -> list[tuple[str, str]]:
        """Every setting in force, in the order that git reads them."""
        return [(setting.key, setting.value) for setting in self._settings]

    @cached_property
    def _settings(self) -> list[Setting]:
        parts = fields(self.git("config", "--list", "-z", "--show-origin"))
        entries = ((origin, *entry.partition("\n")) for origin, entry in zip(parts[::2], parts[1::2], strict=True))
        return [Setting(key, value if has else "true", at.removeprefix("file:")) for at, key, has, value in entries]

    @cached_property
    def tracked(self) -> frozenset[str]:
        return frozenset(chain.from_iterable(self.records("ls-files", "-z")))

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that the ignore rules match. A folder must be given with a trailing slash."""
        request = os.fsencode("".join(f"./{path}\0" for path in paths))  # ./ keeps a leading colon from being magic
        answer = self.ignoring.git("check-ignore", "--no-index", "--stdin", "-z", stdin=request, codes=(0, 1))
        return {path[2:].rstrip("/") for path in fields(answer)}

    def attributes(self, paths: Iterable[str], *names: str, with_unset: bool = False) -> dict[str, dict[str, str]]:
        """Return those of the named attributes that are set, for each path that has any."""
        answer = fields(self.git("check-attr", "--stdin", "-z", *names, stdin=as_lines(paths, "\0")))
        found: dict[str, dict[str, str]] = {}
        for path, name, value in zip(answer[::3], answer[1::3], answer[2::3], strict=True):
            if value != "unspecified" and (with_unset or value != "unset"):
                found.setdefault(path, {})[name] = value
        return found

    def dirty(self, paths: Sequence[str] = ()) -> dict[str, list[str]]:
        """Return the uncommitted files as `status` does. If many paths are given, it returns the others too."""
        return self.status(paths if len(paths) <= MAX_PATHSPECS else ())[1]

    def status(self, paths: Sequence[str] = ()) -> tuple[str | None, dict[str, list[str]]]:
        """Return HEAD's commit and the uncommitted files, among `paths` if any are given.

        Each file comes with the ids of its versions in HEAD and in the index. An untracked file has none.
        """
        options = ("--porcelain=v2", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=all")
        arguments = ("status", *options, "--branch", "--no-ahead-behind", "--", *paths)
        entries = fields(self.git(*arguments, variables=LITERAL_PATHS))
        head = entries[0].removeprefix("# branch.oid ")
        rows = (entry.split(" ", {"1": 8, "u": 10}.get(entry[0], 1)) for entry in entries if entry[0] != "#")
        return None if head == "(initial)" else head, {row[-1]: [] if row[0] == "?" else row[-3:-1] for row in rows}

    def hook_and_config_paths(self) -> set[str]:
        """Return the real paths that the user's git takes hooks, filters or settings from."""
        places = [f"{self.common_dir}/hooks"]
        for key, value in self.config:
            if key == "core.hookspath" and value:
                places.append(self.configured_path(value))
            elif key.startswith("include") and key.endswith(".path"):
                places.append(self.configured_path(value, self.common_dir))
        places += named_scripts(self._settings, self.root, self._environ.get("HOME", ""))
        if os.path.isdir(places[0]):
            places += [entry.path for entry in os.scandir(places[0]) if entry.is_symlink()]
        return {os.path.realpath(place) for place in places}


def open_checkouts(repo: str, paths: Iterable[str], environ: Mapping[str, str]) -> list[Checkout]:
    """Open each of the folders whose .git is a repository. On a machine without git, there are none."""
    if not (program := trusted_program("git", environ, repo)):
        return []
    checkouts = []
    for path in paths:
        dot_git = os.path.join(repo, path, ".git")
        git_dir = os.path.realpath(dot_git) if os.path.isdir(dot_git) else _pointer(dot_git, os.path.dirname(dot_git))
        if git_dir and os.path.exists(f"{git_dir}/HEAD"):
            checkouts.append(Checkout(repo, path, git_dir, program, environ))
    return checkouts


def nearest_checkout(checkouts: Iterable[Checkout], path: str) -> Checkout | None:
    above = (checkout for checkout in checkouts if is_within(path, checkout.path))
    return max(above, key=lambda checkout: len(checkout.path), default=None)


def fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def as_lines(lines: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(line + end for line in lines))


def read_or_empty(path: str) -> bytes:
    """Read a file of the host, following links. A missing file counts as empty."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return b""


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for parent in {os.path.dirname(name) for name in files}:
        os.makedirs(os.path.join(folder, parent), exist_ok=True)
    for name, content in files.items():
        with open(f"{folder}/{name}", "wb") as file:
            file.write(content)


def _pointer(file: str, base: str) -> str | None:
    """Return the folder that a .git file or a commondir file names, or None if the file cannot be read."""
    try:
        with open(file, "rb") as pointer:
            text = os.fsdecode(pointer.readline(4096))
    except OSError:
        return None
    return os.path.realpath(os.path.join(base, text.removeprefix("gitdir: ").rstrip("\r\n\0")))
