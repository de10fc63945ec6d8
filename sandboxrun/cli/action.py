"""The step of action.yml: a run or an import, then the step's outputs."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import msgspec

from sandboxrun.cli.output import annotate, print_error
from sandboxrun.cli.text import Screen
from sandboxrun.errors import UsageError
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.runs import Report

_NO_SHELL = "no shell reads it; for a script, write sh -c '...'"


def main() -> int:
    log, environ = Screen(2), os.environ
    folder = tempfile.mkdtemp(prefix="sandboxrun-", dir=environ["RUNNER_TEMP"])
    report_path, bundle = f"{folder}/report.json", f"{folder}/run.bundle"
    try:
        code = _sandboxrun(log, *_arguments(environ, report_path))
    except UsageError as error:
        code = print_error(error)
    report = Report(command=Program(()))
    if os.path.exists(report_path):
        with open(report_path, "rb") as file:
            report = msgspec.convert(json.load(file), Report)
    annotate(log, report)
    if report.run and report.changes and report.outcome in ("promoted", "held") and environ.get("INPUT_COMMAND"):
        code = _sandboxrun(log, "export", report.run, "-o", bundle) or code
    with open(environ["GITHUB_OUTPUT"], "a") as outputs:
        outputs.write(f"outcome={report.outcome}\n")
        for name, path in (("report", report_path), ("bundle", bundle)):
            outputs.write(f"{name}={path if os.path.exists(path) else ''}\n")
    return code


def words_of(command: str, environ: Mapping[str, str]) -> list[str]:
    """Split the command into words, without a shell.

    A shell on the runner would be unconfined, and one in the sandbox would keep us from recognising the agent.
    """
    command = command.replace("\\\n", "").strip()
    try:
        words = _split(command, " \t")
    except ValueError as error:
        raise UsageError(f"the input `command` cannot be read: {error}", "check its quotes") from None
    if words != _split(command, " \t\n;|&<>"):  # they differ only where one stands outside quotes
        raise UsageError("the input `command` holds a shell operator, or several lines", _NO_SHELL)
    return [_value_of(word, environ) for word in words]


def _split(command: str, separators: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = separators, True, ""
    return list(lexer)


def _value_of(word: str, environ: Mapping[str, str]) -> str:
    if not (word.startswith("$") and word[1:].isidentifier()):
        return word
    if word[1:] not in environ:
        raise UsageError(f"the input `command` names {word}, which is not set", "set it under the step's `env`")
    return environ[word[1:]]


def _arguments(environ: Mapping[str, str], report: str) -> list[str]:
    policy, command, bundle = (environ.get(f"INPUT_{name}", "") for name in ("POLICY", "COMMAND", "BUNDLE"))
    if bool(command) == bool(bundle):
        raise UsageError("the action takes either `command` or `bundle`", "set one of them under `with`")
    options = ["--report", report, *([f"--policy={policy}"] if policy else [])]
    return ["import", *options, "--", bundle] if bundle else ["run", *options, "--", *words_of(command, environ)]


def _sandboxrun(log: Screen, *arguments: str) -> int:
    """Run sandboxrun while the runner's workflow commands are off. Using one stream keeps the lines in order."""
    token = secrets.token_hex(16)
    log.write(f"::stop-commands::{token}\n")
    with subprocess.Popen([sys.executable, "-I", "-m", "sandboxrun", *arguments], stdout=2) as child:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: child.send_signal(number))
    log.write(f"\n::{token}::\n")
    return child.returncode


if __name__ == "__main__":
    sys.exit(main())
