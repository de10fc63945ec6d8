"""Lending a stored login to a run: the agent holds placeholders, and the proxy adds tokens that we keep fresh."""

import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import h11
from msgspec.structs import replace

from sandboxrun.agents.endpoints import Login, LoginKey, Refresh, field_of
from sandboxrun.agents.login import load_login, save_login, tokens_in
from sandboxrun.agents.placeholders import claims_of, disguised, placeholder_like
from sandboxrun.agents.profile import Agent, load_agent, shipped_files
from sandboxrun.errors import UsageError
from sandboxrun.fs.durable import locked
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.headers import is_login_field
from sandboxrun.network.plan import Headers, HostKey, NetworkPlan, Signer, parse_url, rules_of
from sandboxrun.policy.hosts import HostEntry, HostRule, permits, share_a_host
lazy from sandboxrun.network.posting import post

_EARLY_SECONDS = 300  # a token is refreshed this long before it expires
_PAUSE_SECONDS = 10  # between one run's refreshes, since a command may be able to provoke a 401


class LentLogin:
    def __init__(self, agent: Agent, login: Login, path: str) -> None:
        self.name, self.path = agent.name, path
        try:
            content = load_login(path)
        except ValueError, RecursionError:
            raise UsageError(f"the login in {path} cannot be read", "sign in again with `sandboxrun login`") from None
        if not login.keys:
            login = _with_keys(agent, login, content)
        self._listed = {*login.tokens, *(key.field for key in login.keys)}
        self._listed.update(field for key in login.keys if key.refresh for field in key.refresh.saves.values())
        tokens = dict(tokens_in(content, self._listed))
        self._seen = frozenset(token for _, token in tokens_in(content, self._listed))
        placeholders = {token: placeholder_like(token, login.claims) for token in self._seen}
        self.shown = json.dumps(disguised(content, placeholders)).encode()  # the file that the agent finds
        self.placeholders = {field: placeholders[token] for field, token in tokens.items()}
        self._tokens = [LentToken(self, key) for key in login.keys if key.field in tokens]

    @property
    def hidden(self) -> frozenset[str]:
        """Every token that the login has held during this run."""
        return self._seen

    def read(self) -> dict[str, Any]:
        """Read the login anew, since another run may have refreshed it."""
        try:
            content = load_login(self.path)
        except OSError, ValueError, RecursionError:
            raise self.refusal("it is no longer stored") from None
        self._seen |= {token for _, token in tokens_in(content, self._listed)}
        return content

    def refusal(self, reason: str) -> Refusal:
        message = f"{self.name}'s login cannot be used: {reason}; if that lasts, run `sandboxrun login {self.name}`"
        return Refusal(403, message, rule="builtin.network.login")

    def host_keys(self, more: tuple[Signer, ...]) -> Iterator[HostKey]:
        """Yield the routes of the login, each with the token that the proxy adds there.

        Requests to the model also get the signers in `more`. We answer a refresh ourselves, with placeholders.
        """
        for token in self._tokens:
            yield HostKey(rules_of(token.key.model), {}, is_model=True, has_turns=True, signers=(token, *more))
            yield HostKey(rules_of(token.key.account), {}, is_model=True, signers=(token,))
            if refresh := token.key.refresh:
                url = parse_url(refresh.url)
                port = None if url.to.port == 443 else url.to.port
                rule = HostRule(url.to.host, port, methods=("POST",), paths=(url.path,))
                answer = {name: self.placeholders.get(field) for name, field in refresh.saves.items()}
                fixed = {"token_type": "Bearer", "expires_in": 365 * 86400}
                reply = json.dumps({name: value for name, value in answer.items() if value} | fixed).encode()
                yield HostKey((rule,), {}, signers=(token,), answer=reply)

    def signers_for(self, upstream: str) -> tuple[Signer, ...]:
        """Return the tokens for the gateway of an endpoint whose usual URL is `upstream`."""
        return tuple(each for each in self._tokens if not each.key.model or _is_served_by(each.key, upstream))


class LentToken(Signer):
    """One access token or key of a login."""

    def __init__(self, login: LentLogin, key: LoginKey) -> None:
        self._login, self.key = login, key
        self._refreshing = threading.Lock()
        self._next_refresh, self._fault = 0.0, ""

    def hidden(self) -> frozenset[str]:
        return self._login.hidden

    def sign(self, plan: NetworkPlan, request: h11.Request, body: bytes, refused: h11.Request | None) -> Headers:
        placeholder = self._login.placeholders[self.key.field].encode()
        asked = [pair for pair in request.headers if placeholder in pair[1] and is_login_field(pair[0])]
        if not asked:
            return {}
        token = self._current(plan, b"\n".join(value for _, value in refused.headers) if refused else b"")
        return {name: value.replace(placeholder, token.encode(errors="replace")) for name, value in asked}

    def wait(self) -> None:
        with self._refreshing:
            pass

    def _current(self, plan: NetworkPlan, refused: bytes) -> str:
        content = self._login.read()
        if (refresh := self.key.refresh) and self._is_spent(content, refresh, refused, _EARLY_SECONDS):
            with self._refreshing, locked(os.path.dirname(self._login.path)):
                content = self._login.read()  # a refresh token works once, and another run may just have used it
                is_due = self._is_spent(content, refresh, refused, _EARLY_SECONDS)
                if is_due and time.monotonic() >= self._next_refresh:
                    self._fault = self._refresh(plan, content, refresh)
                    self._next_refresh, content = time.monotonic() + _PAUSE_SECONDS, self._login.read()
                if self._fault and self._is_spent(content, refresh, refused, 0):
                    raise self._login.refusal(self._fault)
        return self._token_in(content)

    def _token_in(self, content: Mapping[str, Any]) -> str:
        if not (isinstance(token := field_of(content, self.key.field), str) and token):
            raise self._login.refusal("it has been replaced by one of another kind")
        return token

    def _is_spent(self, content: Mapping[str, Any], refresh: Refresh, refused: bytes, early: int) -> bool:
        token, stated = self._token_in(content), field_of(content, refresh.expires)
        expires = stated / 1000 if isinstance(stated, int | float) else (claims_of(token) or {}).get("exp")
        is_expiring = isinstance(expires, int | float) and 0 < expires < time.time() + early
        return is_expiring or token.encode(errors="replace") in refused

    def _refresh(self, plan: NetworkPlan, content: dict[str, Any], refresh: Refresh) -> str:
        """Store new tokens, or say why there are none."""
        if not isinstance(token := field_of(content, refresh.saves["refresh_token"]), str) or not token:
            return "it has expired, and has no refresh token"
        fields = {"grant_type": "refresh_token", "refresh_token": token} | refresh.fields
        try:
            reply = post(plan, parse_url(refresh.url), fields, as_json=refresh.format == "json")
        except Refusal as refusal:
            return f"its refresh failed ({refusal.message})"
        new = {name: value for name in refresh.saves if isinstance(value := reply.get(name), str) and value}
        for name, value in new.items():
            _set_field(content, refresh.saves[name], value)
        if refresh.expires and "access_token" in new:
            seconds = reply.get("expires_in")
            expires = time.time() + (seconds if isinstance(seconds, int) else 3600)
            _set_field(content, refresh.expires, int(expires * 1000))
        save_login(self._login.path, content)
        return "" if "access_token" in new else "its refresh brought no token"


def _with_keys(agent: Agent, login: Login, content: Mapping[str, Any]) -> Login:
    """Add `keys` to the login of a profile that lists none.

    They come from the shipped profile that has the same login file, or else from the names of the file's fields.
    """
    files = shipped_files()
    for shipped in (load_agent(name, files).profile.login for name in files):
        if shipped and shipped.file == login.file:
            return replace(login, keys=shipped.keys, claims=shipped.claims)
    names = (field for field, _ in tokens_in(content, login.tokens))
    fields = (field for field in names if re.search(r"(?i)(^|\.)(access\w*|token|(?!refresh)\w*key)$", field))
    model = tuple(entry for host in login.hosts for entry in _conversation_routes(agent, host))
    return replace(login, keys=tuple(LoginKey(field, model) for field in fields))


def _conversation_routes(agent: Agent, host: str) -> list[HostEntry | str]:
    """Narrow a host to the routes of the endpoints that it serves, if they list any."""
    entries: list[HostEntry | str] = []
    for endpoint in agent.profile.endpoints:
        with suppress(ValueError):  # a bad URL is reported when the endpoint is used
            url = parse_url(endpoint.upstream)
            for method, path in map(str.split, endpoint.routes if share_a_host(host, str(url.to)) else ()):
                entries.append(HostEntry(str(url.to), (method,), (url.path.rstrip("/") + path,)))
    return entries or [host]


def _is_served_by(key: LoginKey, upstream: str) -> bool:
    with suppress(ValueError):  # a bad URL is reported when the endpoint is used
        return permits((rules_of(key.model),), parse_url(upstream).to)
    return False


def _set_field(content: dict[str, Any], field: str, value: object) -> None:
    *parents, name = field.split(".")
    reduce(lambda node, parent: node.setdefault(parent, {}), parents, content)[name] = value
