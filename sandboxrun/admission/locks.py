"""The locks in the ledger: lockdown, which stops everything, and the locks on single tasks."""

import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

from sandboxrun import log
from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.judge.findings import Action, Finding
from sandboxrun.policy.hosts import HostRule, parse_rules
from sandboxrun.repo.git import Checkout, Git, open_checkouts
from sandboxrun.repo.state import Location, open_state, refuse_nesting
from sandboxrun.store.ledger import is_shared, open_ledger
from sandboxrun.store.sqlite_ledger import Ledger, Unreachable
from sandboxrun.threads import start_thread

_LOCK = ("", "lockdown")  # the scope is empty, since lockdown covers every repository
_POLL_SECONDS = 0.2
_TRUSTED_SECONDS = 5
_URL = r"(?!file:)[\w+]+://(?:.*@)?(?P<host>\[.*?\]|[^/:]+)(?::\d*)?(?P<path>/[^?#]*).*"
_SCP = r"(?:[^/]*@)?(?P<host>[^/:]+):(?!//)(?P<path>.*)"


def ledger_of(caller: Caller, state: str) -> closing[Ledger]:
    return closing(open_ledger(state, caller.environ))


def set_lockdown(caller: Caller, *, is_on: bool, exempt: Sequence[str] = ()) -> None:
    refuse_nesting()
    try:
        _host_rules(exempt)
    except ValueError as error:
        raise UsageError(f"--except: {error}") from None
    state = open_state(caller.state)
    record = {"event": "lockdown", "outcome": "on" if is_on else "off", "except": exempt}
    with ledger_of(caller, state) as ledger:
        if is_on:  # lockdown starts even if the audit trail cannot be written, but it does not end
            ledger.lock(*_LOCK, " ".join(exempt))
        record_maintenance(caller, state, record, is_binding=not is_on)
        if not is_on:
            ledger.unlock(*_LOCK)


def unreachable_ledger(error: Unreachable, action: Action) -> Finding:
    return Finding("ledger", action, f"{error.message}; {error.hint}")


def lockdown_findings(caller: Caller, state: str, action: Action) -> list[Finding]:
    try:
        with ledger_of(caller, state) as ledger:
            if _exemptions(ledger) is None:
                return []
    except Unreachable as error:
        return [unreachable_ledger(error, action)]
    return [Finding("lockdown", action, "lockdown is on; end it with `sandboxrun lockdown off`")]


class LockdownWatch:
    """The state of lockdown during a run. From the first connection on a thread polls it, as a ledger may be slow."""

    def __init__(self, caller: Caller, state: str) -> None:
        self._open_ledger = partial(ledger_of, caller, state)
        self._answer: tuple[tuple[HostRule, ...] | None, float] = ((), 0)  # and the time until which it is trusted
        self._is_started = threading.Lock()
        self._polled = threading.Event()
        self._closed = threading.Event()

    def _watch(self) -> None:
        try:
            with self._open_ledger() as ledger:
                while not self._closed.is_set():
                    with log.best_effort("ask the ledger about lockdown", SandboxrunError):
                        self._answer = (_exemptions(ledger), time.monotonic() + _TRUSTED_SECONDS)
                    self._polled.set()
                    self._closed.wait(_POLL_SECONDS)
        finally:
            self._polled.set()

    def exemptions(self) -> tuple[HostRule, ...] | None:
        """Return the exempt hosts, or None if lockdown is off. A ledger that stops answering counts as lockdown."""
        if self._is_started.acquire(blocking=False):
            start_thread("lockdown", self._watch)
        self._polled.wait()
        exempt, expiry = self._answer
        return exempt if time.monotonic() < expiry else ()

    def close(self) -> None:
        self._closed.set()
        self._polled.set()


def task_findings(caller: Caller, location: Location, task: str) -> list[Finding]:
    with ledger_of(caller, location.state) as ledger:
        reason = ledger.why_locked(ledger_scope(caller, location.repo), task)
    return [Finding("task", "refuse", f"{reason}; release it with `sandboxrun unlock {task}`")] if reason else []


def lock_task(caller: Caller, location: Location, task: str, run: str) -> None:
    reason = f"task '{task}' was terminated by a security finding in run {run}"
    with ledger_of(caller, location.state) as ledger:
        ledger.lock(ledger_scope(caller, location.repo), task, reason)


def unlock_task(caller: Caller, task: str) -> None:
    location = caller.open_location()
    with ledger_of(caller, location.state) as ledger:
        if not ledger.why_locked(scope := ledger_scope(caller, location.repo), task):
            raise UsageError(f"task '{task}' is not locked in {location.repo}", "check its name, and the repository")
        record_maintenance(caller, location.state, {"event": "unlock", "task": task, "repo": location.repo})
        ledger.unlock(scope, task)


def ledger_scope(caller: Caller, repo: str) -> str:
    """Name a repository for the ledger. A shared ledger needs a name on which all clones agree.

    That name comes from git's own folder, which no run can change. Even shallow clones know their origin.
    """
    if not is_shared(caller.environ):
        return repo
    if chosen := caller.environ.get("SANDBOXRUN_LEDGER_SCOPE", "").strip():
        return chosen
    checkouts = open_checkouts(repo, [""], caller.environ)
    return (checkouts and _identity(checkouts[0], caller.environ)) or repo


def _exemptions(ledger: Ledger) -> tuple[HostRule, ...] | None:
    """Return the hosts that lockdown exempts, or None while it is off."""
    entries = ledger.why_locked(*_LOCK)
    return None if entries is None else _host_rules(entries.split())


def _host_rules(entries: Sequence[str]) -> tuple[HostRule, ...]:
    return tuple(rule for entry in entries for rule in parse_rules(entry))


def _identity(checkout: Checkout, environ: Mapping[str, str]) -> str | None:
    """Name a clone by its origin's URL, or else by its root commit, or else by its origin's root commit or folder."""
    origin = dict(checkout.config).get("remote.origin.url", "")
    if remote := re.fullmatch(_URL, origin) or re.fullmatch(_SCP, origin):
        return f"{remote['host']}/{remote['path'].strip('/').removesuffix('.git')}".lower()
    if (root := _root_commit(checkout)) or not origin:
        return root
    folder = os.path.realpath(os.path.join(checkout.root, origin.removeprefix("file://")))
    git_dir = next((path for path in (f"{folder}/.git", folder) if os.path.isfile(f"{path}/HEAD")), None)
    return (git_dir and _root_commit(Git(checkout.program, folder, git_dir, environ))) or folder


def _root_commit(git: Git) -> str | None:
    """Return the first commit, or None in a shallow clone, where the apparent root moves with every fetch."""
    if git.lines("rev-parse", "--is-shallow-repository") == ["true"] or not git.resolve("HEAD"):
        return None
    return git.lines("rev-list", "--first-parent", "--max-parents=0", "HEAD", "--")[0]
