"""The entry point, and the one place where errors become exit codes. It loads only what the command line asks for."""

import gc
import os
import sys
import threading
from itertools import takewhile
from typing import NoReturn, cast

from sandboxrun.errors import SandboxrunError
from sandboxrun.signals import process_interrupts
lazy from sandboxrun.cli.app import run_command
lazy from sandboxrun.cli.caller import latest_caller, print_log
lazy from sandboxrun.cli.output import print_error
lazy from sandboxrun.cli.run import run_form

VERSION = "0.2.0"  # as in pyproject.toml; reading the package's metadata would take as long as a run
_OWN_OPTIONS = ("-h", "--help")


def main() -> NoReturn:
    if system := _unsupported_system():
        print(f"sandboxrun: {system} is not supported; use Linux, WSL2, or a Linux container or VM", file=sys.stderr)
        sys.exit(SandboxrunError.exit_code)
    gc.set_threshold(200_000)  # a run makes many small values and next to no cycles
    threading.excepthook = lambda failure: _explain(cast(Exception, failure.exc_value))  # the default does not redact
    try:
        _open_standard_streams()
        process_interrupts()
        code = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = 130
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 0
    except Exception as error:
        code = _explain(error)
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    finally:
        os._exit(code)  # everything is closed or synced; taking the interpreter apart would only cost time


def _unsupported_system() -> str | None:
    if sys.platform != "linux":
        return {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
    return "WSL1" if os.uname().release.endswith("-Microsoft") else None  # WSL2 spells it in lower case


def _open_standard_streams() -> None:
    """Open /dev/null on each closed standard stream, or a file of ours would take its number and reach the command."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _dispatch(arguments: list[str]) -> int:
    # What follows `--`, or the program that `learn` runs, belongs to that program.
    own = list(takewhile(lambda word: word not in ("--", "learn"), arguments))
    if "--verbose" in own:
        print_log()
        arguments = [word for word in own if word != "--verbose"] + arguments[len(own) :]
    first = arguments[0] if arguments else "--help"
    if first in ("--version", "-V"):
        print(f"sandboxrun {VERSION}")
        return 0
    if first == "run" or (first.startswith("-") and first not in _OWN_OPTIONS):
        return run_form(arguments[first == "run" :])
    return run_command(arguments or [first])


def _explain(error: Exception) -> int:
    """Print an error, redacted, and return its exit code."""
    return print_error(latest_caller().explain(error))
