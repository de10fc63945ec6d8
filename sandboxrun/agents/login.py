"""Logins for the sandbox. Each run gets a copy of one JSON file, and only refreshed tokens are saved back."""

import json
import os
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandboxrun import log
from sandboxrun.agents.profile import Agent, Login, load_agent, login_path, profile_files
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.policy.document import suggest
from sandboxrun.repo.state import open_state, refuse_nesting
from sandboxrun.sandbox.home import get_file, put_file, replace_file
from sandboxrun.secrets.detectors import Secret
from sandboxrun.secrets.variables import could_be_secret, is_secret_variable
from sandboxrun.threads import start_thread

_POLL_SECONDS = 0.2
_SHORTEST_TOKEN = 16


def read_login(home: str, login: Login) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):  # the file is polled, and may be absent or half written
        content = json.loads(get_file(home, login.file) or b"")
        return content if isinstance(content, dict) else None
    return None


def save_login(path: str, content: dict[str, Any]) -> None:
    durable.replace(path, json.dumps({"version": 1, "content": content}).encode())


def login_secrets(state: str) -> Iterator[Secret]:
    """Yield the tokens of every stored login."""
    pending: list[dict[str, Any]] = []
    folder = f"{state}/logins"
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with suppress(OSError, ValueError):  # not logged: the error could quote a byte of the file
            pending.append(_load(f"{folder}/{name}"))
    for fields in pending:
        pending += (value for value in fields.values() if isinstance(value, dict))
        for name, value in fields.items():
            is_token = name in ("access", "refresh") or is_secret_variable(name)
            if is_token and isinstance(value, str) and len(value) >= _SHORTEST_TOKEN and could_be_secret(value):
                token = value.encode(errors="replace")
                yield Secret(token, "a token of an agent's login", is_certain=True, is_login_token=True)


@contextmanager
def borrowed_login(path: str, login: Login, home: str) -> Iterator[None]:
    """Keep a copy of the login in the home, in sync. A refresh token works once, so other runs need each new one."""
    try:
        agreed = _load(path)
    except ValueError:
        raise UsageError(f"the login in {path} cannot be read", "sign in again with `sandboxrun login`") from None
    put_file(home, login.file, json.dumps(agreed).encode())
    ended = threading.Event()

    def poll() -> None:
        nonlocal agreed
        is_last = False
        while not is_last:
            is_last = ended.wait(_POLL_SECONDS)
            with suppress(OSError, ValueError):  # the user has signed out, or the command has damaged its home
                agreed = _synchronize(path, login, home, agreed)

    thread = start_thread("login", poll)
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with log.best_effort("remove the login from the private home"):
            put_file(home, login.file, None)


def sign_out(caller: Caller, name: str) -> bool:
    """Delete the agent's stored login, and tell whether there was one."""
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
    login = agent.profile.login
    if not (login and login.command):
        keys = ", ".join(key for endpoint in agent.profile.endpoints for key in endpoint.keys)
        raise UsageError(f"{name} has no login", f"set one of {keys}" if keys else f"add `login` to {files[name]}")
    path = login_path(open_state(caller.state), agent)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return agent, login, path


def _synchronize(path: str, login: Login, home: str, agreed: dict[str, Any]) -> dict[str, Any]:
    """Copy a change in the stored login to the home, or else save refreshed tokens. Return what both now agree on."""
    with locked(os.path.dirname(path)):
        stored = _load(path)
        if stored != agreed:
            replace_file(home, login.file, json.dumps(stored).encode())
            return stored
        refreshed: dict[str, Any] = _refreshed(stored, read_login(home, login), login.tokens)
        if refreshed != stored:
            save_login(path, refreshed)
        return refreshed


def _refreshed(stored: Any, offered: Any, tokens: Container[str]) -> Any:
    """Take new token values only. No field is added, removed or emptied, so no run can plant a setting or sign out."""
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
