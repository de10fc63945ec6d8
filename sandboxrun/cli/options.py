"""The options of the run form."""

import argparse
from typing import Any

from sandboxrun.cli.arguments import Parser
from sandboxrun.cli.caller import error_report
from sandboxrun.cli.output import ReportFile
from sandboxrun.errors import UsageError
from sandboxrun.policy.grants import UserGrants
from sandboxrun.policy.hints import GRANT_KEYS
from sandboxrun.policy.schema import LAND_CHOICES
from sandboxrun.sandbox.backends import ISOLATION_CHOICES, WORKSPACE_CHOICES

_HINT = "options come first, then `--`, then the command; see `sandboxrun run --help`"


def run_parser() -> Parser:
    options = Parser(
        _HINT,
        prog="sandboxrun",
        usage="sandboxrun [OPTIONS] -- COMMAND [ARG...]",
        description="Run COMMAND on a private view of the repository. Its changes land only if the policy allows all.",
        argument_default=argparse.SUPPRESS,
    )
    add = options.add_argument
    add("--policy", metavar="FILE", help="a path, or the name of your own or a shipped policy (default: default)")
    add("--allow-host", metavar="HOST", dest="host", action="append", help="let the default policy reach this host")
    add("--mount", metavar="PATH", action="append", help="let it read this file or folder of this machine")
    add("--reveal", metavar="PATH", action="append", help="let it read this secret file of the repository")
    add("--env", metavar="NAME[=VALUE]", action="append", help="let it have this variable")
    add("--publish", metavar="PORT", type=int, action="append", help="let this machine reach a server inside")
    add("--from", metavar="RUN", dest="start_from", help="start on the work of a kept run")
    add("--land", choices=LAND_CHOICES, help="when changes land: at the exit, or after each turn too")
    add("--repo", metavar="DIR", help="default: the git top level, else the current folder")
    add("--review", action="store_true", help="hold the changes for a person, even when they pass")
    add("--report", metavar="FILE", help="write the JSON report, on every outcome")
    add("--user", metavar="ID", help="on whose behalf (default: your login name)")
    add("--profile", metavar="NAME", help="narrow the policy by one of its profiles")
    add("--task", metavar="NAME", help="a security finding locks this task until `sandboxrun unlock`")
    add("--parent", metavar="RUN", help="run as its delegate, under no more than its policy")
    add("--label", metavar="KEY=VALUE", type=_label, action="append", help="for the report and the audit")
    add("--env-file", metavar="FILE", help="adds to sandboxrun's own environment, not to the command's")
    add("--workspace", choices=WORKSPACE_CHOICES)
    add("--isolation", choices=ISOLATION_CHOICES)
    add("--quiet", action="store_true", help="print nothing when the run lands or changes nothing")
    add("--verbose", action="store_true", help="print what sandboxrun does and decides; every command takes this")
    return options


def read_options(words: list[str], argv: tuple[str, ...]) -> dict[str, Any]:
    """Return the options that were given, with the names and types that they have in a Request."""
    try:
        known, rest = (parser := run_parser()).parse_known_args(words)
        parser.refuse(rest, "`--` is missing before")
    except UsageError as error:
        only_report = Parser(_HINT, add_help=False)  # bad usage is written to --report too
        only_report.add_argument("--report")
        if path := only_report.parse_known_args(words)[0].report:
            ReportFile(path).write(error_report(argv, error))
        raise
    given = vars(known)
    given["grants"] = UserGrants(**{kind: tuple(given.pop(kind, ())) for kind in GRANT_KEYS})
    given["publish"] = tuple(given.pop("publish", ()))
    given["labels"] = dict(given.pop("label", ()))
    return given


def _label(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise argparse.ArgumentTypeError("write KEY=VALUE")
    return key, value
