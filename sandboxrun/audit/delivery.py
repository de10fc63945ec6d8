"""Sending records to commands, webhooks and Matrix rooms. No error here repeats a URL, a token or a reply.

A run starts this module as a short-lived background process.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from urllib.parse import quote

from msgspec import Struct

from sandboxrun.audit import outbox
from sandboxrun.audit.reader import Record, describe, parse
from sandboxrun.errors import HostError
from sandboxrun.policy.items import Matrix, Webhook, as_webhook, check_url
from sandboxrun.repo.host_programs import checked_argv, host_environment

_COMMAND_SECONDS = 30
_TIMEOUT_SECONDS = 15
_MAX_RETRIES = 3
_MAX_MESSAGE_BYTES = 8000  # an event holds 64 KiB, after JSON's escapes


class _Reply(Struct, frozen=True):
    status: int
    body: Record
    retry_after: str


def deliver(state: str, folder: str, environ: Mapping[str, str], *, wait: bool = True) -> outbox.Delivery:
    address = outbox.address_of(folder)
    sink = address.sink

    def send(line: bytes, record: Record) -> None:
        if sink.command:
            _run_command(sink.command, environ, address.repo, line)
        elif sink.matrix:
            post_to_matrix(sink.matrix, environ, record)
        else:
            post_to_webhook(as_webhook(sink.webhook), environ, line, record)

    return outbox.drain(state, folder, send, wait=wait)


def post_to_webhook(webhook: Webhook, environ: Mapping[str, str], line: bytes, record: Record) -> None:
    url = webhook.url or _read_variable(environ, webhook.url_env)
    try:
        check_url(url)
    except ValueError as error:
        raise HostError(f"{webhook.url_env} cannot be used: {error}") from None
    headers = {"Idempotency-Key": quote(str(record.get("hash"))), **_bearer(environ, webhook.token_env)}
    answer = _request("POST", url, headers, line)
    if answer.status == 413:  # one large record must not block all that follow
        brief = {key: value for key, value in record.items() if not isinstance(value, list | dict)}
        answer = _request("POST", url, headers, json.dumps(brief | {"abridged": True}).encode())
    _expect_success(answer)


def post_to_matrix(matrix: Matrix, environ: Mapping[str, str], record: Record) -> None:
    api, headers = f"{matrix.homeserver.rstrip('/')}/_matrix/client/v3", _bearer(environ, matrix.token_env)
    room = matrix.room
    if room.startswith("#"):
        found = _expect_success(_request("GET", f"{api}/directory/room/{quote(room, safe='')}", headers, None))
        room = str(found.get("room_id"))
    content = {"msgtype": "m.notice", "body": _message(record), "m.mentions": {}}
    transaction = quote(str(record.get("hash")), safe="")  # this lets the homeserver drop a repeat
    url = f"{api}/rooms/{quote(room, safe='')}/send/m.room.message/{transaction}"
    if "event_id" not in _expect_success(_request("PUT", url, headers, json.dumps(content).encode())):
        raise HostError("the answer is not a Matrix homeserver's")


def _run_command(argv: Sequence[str], environ: Mapping[str, str], repo: str, line: bytes) -> None:
    environ, null = host_environment(environ, repo), subprocess.DEVNULL
    argv = checked_argv(argv, environ, repo)
    try:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=null, stderr=null, cwd="/", env=environ, start_new_session=True
        )
    except OSError as error:
        raise HostError(f"it cannot be started: {error.strerror}") from None
    with process:
        try:
            process.communicate(line, _COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise HostError(f"it did not end within {_COMMAND_SECONDS}s") from None
    if process.returncode:
        raise HostError(f"it exited with {process.returncode}")


def _message(record: Record) -> str:
    text = "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in describe(record))
    text = re.sub("(?i)@(?=room)", "(at)", text)  # for servers and bridges that know no m.mentions
    return f"{text.encode()[:_MAX_MESSAGE_BYTES].decode(errors='ignore')}\nhead: {record.get('hash')}"


def _read_variable(environ: Mapping[str, str], name: str | None) -> str:
    value = environ.get(name or "", "").strip()
    if not re.fullmatch("[!-~]+", value):
        raise HostError(f"{name} holds spaces or other stray characters" if value else f"{name} is not set")
    return value


def _bearer(environ: Mapping[str, str], name: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {_read_variable(environ, name)}"} if name else {}


def _expect_success(answer: _Reply) -> Record:
    if 200 <= answer.status < 300:
        return answer.body
    code = str(answer.body.get("errcode"))
    detail = f" {code}" if re.fullmatch("M_[A-Z_]{1,40}", code) else ""
    raise HostError(f"it answered {answer.status}{detail}" + "; redirects are not followed" * (answer.status < 400))


def _request(method: str, url: str, headers: dict[str, str], body: bytes | None) -> _Reply:
    headers = {"Content-Type": "application/json", "User-Agent": "sandboxrun", **headers}
    request = urllib.request.Request(url, body, headers, method=method)
    for _ in range(_MAX_RETRIES):
        if (answer := _fetch_with_deadline(request)).status != 429:
            return answer
        time.sleep(min(float(answer.retry_after), _TIMEOUT_SECONDS) if answer.retry_after.isdecimal() else 5)
    return _fetch_with_deadline(request)


def _fetch_with_deadline(request: urllib.request.Request) -> _Reply:
    """Fetch on another thread. With only a socket timeout, a server that trickles bytes could block us for ever."""
    answer: Future[_Reply] = Future()

    def fetch() -> None:
        try:
            answer.set_result(_fetch(request))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    try:
        return answer.result(_TIMEOUT_SECONDS)
    except Exception as error:
        cause = getattr(error, "reason", error)
        raise HostError(f"no answer: {getattr(cause, 'strerror', None) or type(cause).__name__}") from None


def _fetch(request: urllib.request.Request) -> _Reply:
    opener = urllib.request.OpenerDirector()  # it has no redirect handler, so it follows none
    tunnels = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
    for handler in (urllib.request.ProxyHandler(tunnels), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
        return _Reply(response.status, parse(response.read(1 << 16)) or {}, response.headers.get("Retry-After", ""))


if __name__ == "__main__":
    with suppress(BlockingIOError):  # another process is already waiting to deliver these records
        deliver(sys.argv[1], sys.argv[2], os.environ, wait=False)
