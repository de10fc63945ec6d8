"""A sandbox-only login: one JSON file, lent to each run. Only refreshed tokens come back."""

import json
import os
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandboxrun.agents.home import get_file, put_file, swap_file
from sandboxrun.agents.profile import Login
from sandboxrun.errors import UsageError
from sandboxrun.fs import durable
from sandboxrun.fs.lock import locked
from sandboxrun.judge.credentials import could_be_secret
from sandboxrun.judge.secrets import Secret
from sandboxrun.policy.builtin import looks_secret

_POLL_SECONDS = 0.2
_SHORTEST_TOKEN = 16
TOKEN_NAME = "a token of an agent's login"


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
                yield Secret(value.encode(errors="replace"), TOKEN_NAME, is_certain=True)


@contextmanager
def lent_login(path: str, login: Login, home: str) -> Iterator[None]:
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

    thread = threading.Thread(target=keep_in_step, args=(lent,), name="login", daemon=True)
    thread.start()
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
