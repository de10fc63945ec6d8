"""The socket on which a live run takes requests from other sandboxrun commands. No sandbox can reach it."""

import json
import os
import socket
import sys
import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sandboxrun.admission.recovery import recovered_location
from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.tree import FOLDER, opened
from sandboxrun.linux.pausing import is_stopped
from sandboxrun.live.attendant import control_address
from sandboxrun.repo.state import RunFolder
from sandboxrun.store.runs import Report, Run, find_run

_WAIT_SECONDS = 10


class ControlRequest(Struct, frozen=True):
    action: Literal["ping", "preview", "whole preview", "apply"]
    cwd: str = "/"
    options: dict[str, Any] = {}


class ControlReply(Struct, frozen=True):
    folder: str = ""  # of a preview
    report: Report | None = None
    error: tuple[str, str, int] | None = None  # the message, the hint and the exit code


def ask_if_live(caller: Caller, reference: str, request: ControlRequest) -> tuple[Run, ControlReply | None]:
    """Find a run, and send it the request unless it has ended. Wait a little for one that is starting or ending."""
    location, deadline = recovered_location(caller), time.monotonic() + _WAIT_SECONDS
    run = find_run(location.state, location.folder, reference)
    while not run.has_report() and run.is_live() and time.monotonic() < deadline:
        if reply := _ask(run, request):
            return run, reply
        time.sleep(0.02)
    return run, None


def _ask(run: RunFolder, request: ControlRequest) -> ControlReply | None:
    """Send a request to a live run, and return its reply. Return None if it takes no requests now."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with opened(os.path.dirname(run.control), FOLDER) as folder:
                connection.connect(control_address(folder, run))
            _refuse_if_suspended(run, connection)
            send(connection, request)
            reply = receive(connection, ControlReply)
        except FileNotFoundError, ConnectionError:
            return None
    if reply and reply.error:
        error = SandboxrunError(*reply.error[:2])
        error.exit_code = reply.error[2]
        raise error
    return reply


def _refuse_if_suspended(run: RunFolder, connection: socket.socket) -> None:
    pid = int.from_bytes(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), sys.byteorder)
    if is_stopped(pid):
        raise UsageError(f"run {run.id} is suspended", "resume it with `fg` in its terminal, and try again")


def send(connection: socket.socket, message: object) -> None:
    connection.sendall(stored.encode(message) + b"\n")


def receive[T](connection: socket.socket, kind: type[T]) -> T | None:
    with connection.makefile("rb") as file:
        line = file.readline()
    return msgspec.convert(json.loads(line), kind) if line.endswith(b"\n") else None
