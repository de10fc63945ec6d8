"""A sandbox-only login: one JSON file, lent to each run. Only refreshed tokens come back."""

import json
import os
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandboxrun.agents.profile import Agent, Login, load_agent, login_path, profile_files
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.policy.document import suggest
from sandboxrun.repo.state import open_state, refuse_nesting
from sandboxrun.sandbox.home import get_file, put_file, swap_file
from sandboxrun.secrets.detectors import Secret
from sandboxrun.secrets.variables import could_be_secret, looks_secret
from sandboxrun.threads import start_thread

_POLL_SECONDS = 0.2
_SHORTEST_TOKEN = 16


def read_login(home: str, login: Login) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        content = json.loads(get_file(home, login.file) or b"")
        return content if isinstance(content, dict) else None
    return None


def save_login(path: str, content: dict[str, Any]) -> None:
    durable.replace(path, json.dumps({"version": 1, "content": content}).encode())


def login_secrets(state: str) -> Iterator[Secret]:
    """The tokens of every stored login."""
    pending: list[dict[str, Any]] = []
    for name in os.listdir(folder) if os.path.isdir(folder := f"{state}/logins") else ():
        with suppress(OSError, ValueError):
            pending.append(_load(f"{folder}/{name}"))
    for fields in pending:
        pending += (value for value in fields.values() if isinstance(value, dict))
        for name, value in fields.items():
            is_token = name in ("access", "refresh") or looks_secret(name.upper())
            if is_token and isinstance(value, str) and len(value) >= _SHORTEST_TOKEN and could_be_secret(value):
                yield Secret(
                    value.encode(errors="replace"), "a token of an agent's login", is_certain=True, is_login_token=True
                )


@contextmanager
def borrowed_login(path: str, login: Login, home: str) -> Iterator[None]:
    """A refresh token works once, so each run's new one must reach the store, and the other runs, at once."""
    try:
        lent = _load(path)
    except ValueError:
        raise UsageError(f"the login in {path} cannot be read", "sign in again with `sandboxrun login`") from None
    put_file(home, login.file, json.dumps(lent).encode())
    over = threading.Event()

    def keep_in_step(lent: dict[str, Any]) -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(_POLL_SECONDS)
            with suppress(OSError, ValueError):  # signed out meanwhile, or the command has spoilt its home
                lent = _exchange(path, login, home, lent)

    thread = start_thread("login", lambda: keep_in_step(lent))
    try:
        yield
    finally:
        over.set()
        thread.join()
        with suppress(OSError):
            put_file(home, login.file, None)


def _exchange(path: str, login: Login, home: str, lent: dict[str, Any]) -> dict[str, Any]:
    """Returns what the home and the store now agree on."""
    with locked(os.path.dirname(path)):
        stored = _load(path)
        if stored != lent:
            swap_file(home, login.file, json.dumps(stored).encode())
            return stored
        refreshed: dict[str, Any] = _refreshed(stored, read_login(home, login), login.tokens)
        if refreshed != stored:
            save_login(path, refreshed)
        return refreshed


def _refreshed(stored: Any, offered: Any, tokens: Container[str]) -> Any:
    """No field is added, removed or emptied, so no run can plant a setting in another, or sign it out."""
    if not (isinstance(stored, dict) and isinstance(offered, dict)):
        return stored
    return {
        name: offered[name]
        if name in tokens and offered.get(name) and isinstance(offered[name], str | int | float)
        else _refreshed(value, offered.get(name), tokens)
        for name, value in stored.items()
    }


def _load(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        match json.load(file):
            case {"version": 1, "content": dict(content)}:
                return content
    raise ValueError("not a stored login")


def sign_out(caller: Caller, name: str) -> bool:
    """Whether there was a login."""
    path = find_login(caller, name)[2]
    with locked(os.path.dirname(path)), suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False


def find_login(caller: Caller, name: str) -> tuple[Agent, Login, str]:
    refuse_nesting()
    files = profile_files(caller.environ)
    if name not in files:
        raise UsageError(f"there is no agent '{name}'", suggest(name, sorted(files)))
    agent = load_agent(name, files)
    if not (login := agent.profile.login) or not login.command:
        keys = ", ".join(key for endpoint in agent.profile.endpoints for key in endpoint.keys)
        raise UsageError(f"{name} has no login", f"set one of {keys}" if keys else f"add `login` to {files[name]}")
    path = login_path(open_state(caller.state), agent)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return agent, login, path
