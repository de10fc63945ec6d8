"""A sandbox-only login: one JSON file, lent to each run. Only refreshed tokens come back."""

import json
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from os.path import dirname
from typing import Any

from sandboxrun.agents.home import get_file, put_file, swap_file
from sandboxrun.agents.profile import Login
from sandboxrun.errors import UsageError
from sandboxrun.fs import durable
from sandboxrun.fs.lock import locked

_POLL_SECONDS = 0.2


def read_login(home: str, login: Login) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        content = json.loads(get_file(home, login.file) or b"")
        return content if isinstance(content, dict) else None
    return None


def save_login(path: str, content: dict[str, Any]) -> None:
    durable.replace(path, json.dumps({"version": 1, "content": content}).encode())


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
    with locked(dirname(path)):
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
