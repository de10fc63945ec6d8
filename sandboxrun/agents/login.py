"""The stored logins. Each is the JSON file that an agent's sign-in wrote, and no sandbox ever sees its tokens."""

import json
import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

from sandboxrun.agents.endpoints import Login
from sandboxrun.agents.profile import Agent, load_agent, login_path, profile_files
from sandboxrun.caller import Caller
from sandboxrun.errors import UsageError
from sandboxrun.fs import durable
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import names_in
from sandboxrun.policy.document import suggest
from sandboxrun.repo.state import open_state, refuse_nesting
from sandboxrun.sandbox.home import get_file
from sandboxrun.secrets.detectors import Secret, find_shapes
from sandboxrun.secrets.variables import could_be_secret, is_secret_variable

_SHORTEST_TOKEN = 16
_TOKEN_NAME = r"(?i)access|refresh|.*(token|key|secret|password)"
_JWT = r"eyJ[\w-]+\.[\w-]+\.[\w-]*"


def read_login(home: str, login: Login) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):  # the sign-in wrote no file, or no JSON
        content = json.loads(get_file(home, login.file) or b"")
        return content if isinstance(content, dict) else None
    return None


def load_login(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        match json.load(file):
            case {"version": 1, "content": dict(content)}:
                return content
    raise ValueError("not a stored login")


def save_login(path: str, content: dict[str, Any]) -> None:
    """Store a login. The caller holds the lock on its folder."""
    durable.replace(path, json.dumps({"version": 1, "content": content}).encode())


def keep_sign_in(path: str, name: str, content: dict[str, Any] | None, exit_code: int | None) -> None:
    if not content:
        raise UsageError(f"{name} ended with {exit_code} and saved no login", f"try `sandboxrun login {name}` again")
    with locked(os.path.dirname(path)):
        save_login(path, content)


def tokens_in(content: object, listed: Container[str] = (), field: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted field and the value of each token or key. `listed` names more fields that hold one."""
    if isinstance(content, dict):
        for name, value in content.items():
            yield from tokens_in(value, listed, f"{field}.{name}" if field else name)
    elif isinstance(content, list):
        for value in content:
            yield from tokens_in(value, listed, field)
    elif isinstance(content, str) and content and not re.match(r"\d{4}-\d\d-\d\dT", content):
        name = field.rpartition(".")[2]
        is_named = name in listed or field in listed or re.fullmatch(_TOKEN_NAME, name)
        is_likely = len(content) >= _SHORTEST_TOKEN and is_secret_variable(name)
        if is_named or is_likely or re.fullmatch(_JWT, content) or any(find_shapes(content.encode(errors="replace"))):
            yield field, content


def login_secrets(state: str) -> Iterator[Secret]:
    """Yield the tokens of every stored login."""
    folder = f"{state}/logins"
    for name in names_in(folder):
        with suppress(OSError, ValueError, RecursionError):  # not logged: the error could quote a byte of the file
            for _, token in tokens_in(load_login(f"{folder}/{name}")):
                if len(token) >= _SHORTEST_TOKEN and could_be_secret(token):
                    yield Secret(token.encode(errors="replace"), "a token of an agent's login", is_certain=True)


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
