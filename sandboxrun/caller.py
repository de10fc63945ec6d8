"""Whoever asked sandboxrun to do something, and the one boundary at which everything that leaves is redacted.

Findings, log lines, errors, reports and audit records all pass `Caller.redact` on their way out.
"""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
lazy import traceback

from sandboxrun.errors import SandboxrunError, UsageError, as_user_error
from sandboxrun.fs import durable
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import is_within
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.state import Location, find_repository, is_project, new_id, open_state, refuse_nesting, state_path
from sandboxrun.secrets.credentials import secrets_in_files
from sandboxrun.secrets.detectors import KnownSecrets, Secret
from sandboxrun.secrets.files import is_secret_name
from sandboxrun.secrets.redaction import redact
from sandboxrun.secrets.variables import read_env_file, secrets_in_environment
from sandboxrun.signals import Interrupts


class Caller:
    """The folder and environment in which sandboxrun was called, the secrets known so far, and where events go."""

    def __init__(
        self,
        cwd: str,
        environ: Mapping[str, str],
        agent_secrets: Callable[[Mapping[str, str], str], Iterable[Secret]],
        repo: str | None = None,
        on_finding: Callable[[Finding], None] = lambda *_: None,
        on_progress: Callable[[str, int, int], None] = lambda *_: None,
    ) -> None:
        """`agent_secrets` finds the agents' keys and logins, given the environment and the state folder."""
        self.cwd, self.environ, self.repo = cwd, dict(environ), repo
        self.on_finding = on_finding  # any thread may call this
        self.on_progress = on_progress  # this takes the task, how much of it is done, and its size
        self.on_start: Callable[[str], None] = lambda _: None  # this takes the id of each run that is about to start
        self.on_screen: dict[Finding, int] = {}  # each that the user can still see, with the lines printed since
        self.interrupts: Interrupts | None = None
        self._agent_secrets = agent_secrets
        self._env_file: dict[str, str] = {}
        self._keys: list[Secret] = []
        self._sources: list[Callable[[], Iterable[Secret]]] = []
        self._known: KnownSecrets | None = None

    @property
    def state(self) -> str:
        return state_path(self.environ, self.cwd)

    def in_background(self, cwd: str | None = None) -> Caller:
        """Return a copy for work beside a running command. It takes no signals, and draws nothing on the screen."""
        other = Caller(cwd or self.cwd, self.environ, self._agent_secrets, self.repo)
        other._env_file, other._sources, other._known = self._env_file, list(self._sources), self._known
        other._keys = self._keys
        return other

    def allow_signals(self) -> None:
        if self.interrupts:
            self.interrupts.allow()

    def defer_signals(self) -> None:
        if self.interrupts:
            self.interrupts.defer()

    def find_repository(self) -> str:
        return find_repository(self.cwd, self.repo)

    def cwd_in(self, repo: str) -> str:
        """Return where a command starts: in the current folder if that is in the repository, and else at its top."""
        return cwd if is_within(cwd := os.path.realpath(self.cwd), repo) else repo

    def open_location(self) -> Location:
        """Find the repository, and make sure that the state folder can keep its runs."""
        refuse_nesting()
        if not is_project(repo := self.find_repository(), self.environ):
            problem = f"{repo} holds your home folder or the system, so it cannot be the repository"
            raise UsageError(problem, "change to a project's folder, or name one with --repo")
        return Location(repo, open_state(self.state, repo))

    def load_env_file(self, name: str) -> None:
        """Add the entries of `--env-file` to the environment. They win over what is there."""
        self._env_file, self._known = read_env_file(os.path.join(self.cwd, name), name), None
        self.environ |= self._env_file

    def own_secrets(self, declared: Container[str] = ()) -> Iterator[Secret]:
        """Yield the secrets in the environment and in stored logins. `declared` variables are known to hold a key."""
        yield from secrets_in_environment(self.environ, declared, self._env_file)
        yield from self._keys
        yield from self._agent_secrets(self.environ, self.state)

    def add_key(self, secret: Secret) -> None:
        """Count a value that was fetched during the run among our own secrets."""
        self._keys.append(secret)
        self._known = None

    def add_secrets(self, source: Callable[[], Iterable[Secret]]) -> None:
        """Redact these from now on too. The source is called only once there is something to redact."""
        self._sources.append(source)
        self._known = None

    def forget_redaction(self) -> None:
        """Ask the sources again before anything more is redacted."""
        self._known = None

    def redact[T](self, value: T) -> T:
        if not self._sources:
            return redact(KnownSecrets(self._secrets_before_survey()), value)
        self._known = known = self._known or KnownSecrets(secret for source in self._sources for secret in source())
        return redact(known, value)

    def _secrets_before_survey(self) -> Iterator[Secret]:
        yield from self.own_secrets()
        with suppress(UsageError):  # there is no repository
            repo = self.find_repository()
            yield from secrets_in_files(repo, filter(is_secret_name, names_in(repo)))

    def notify(self, finding: Finding) -> None:
        self.on_finding(self.redact(finding))

    def explain(self, error: Exception) -> SandboxrunError:
        """Turn any error into a redacted one for the user. A fault of our own leaves its traceback in a file."""
        if isinstance(error, SandboxrunError | OSError):
            shown = as_user_error(error)
        else:
            shown = SandboxrunError(f"a fault in sandboxrun: {error!r}", self._save_traceback(error))
        shown.message, shown.hint = self.redact((shown.message, shown.hint))
        shown.args = (shown.message,)
        return shown

    def _save_traceback(self, error: Exception) -> str:
        """Write the redacted traceback to a file, and return a hint that names the file."""
        text = self.redact("".join(traceback.format_exception(error)))
        try:
            os.makedirs(folder := f"{open_state(self.state)}/tracebacks", 0o700, exist_ok=True)
            durable.replace(path := f"{folder}/{new_id()}.txt", text.encode(errors="backslashreplace"), sync=False)
        except SandboxrunError, OSError:
            return f"please report it, with this traceback, which could not be saved: {text}"
        return f"please report it, with the traceback in {path}"

    def counted[T](self, task: str, items: Sequence[T]) -> Iterator[T]:
        """Yield the items, and tell the caller how far the task has got."""
        for done, item in enumerate(items):
            self.on_progress(task, done, len(items))
            yield item
        self.on_progress(task, len(items), len(items))
