"""The run form. It is parsed by argparse, since loading typer would cost as much as a whole run."""

import argparse
import os
import signal
from typing import NoReturn

from sandboxrun.cli.announce import announce
from sandboxrun.cli.caller import this_process
from sandboxrun.cli.report_file import ReportFile
from sandboxrun.cli.text import Screen
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.request import Request
from sandboxrun.pipeline.run import run
from sandboxrun.sandbox.supervisor import Interrupts
from sandboxrun.store.report import Program, Report, with_error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, "options come first, then `--`, then the command; see `sandboxrun run --help`")


def _label(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise argparse.ArgumentTypeError("write KEY=VALUE")
    return key, value


def parser() -> argparse.ArgumentParser:
    options = _Parser(
        prog="sandboxrun",
        usage="sandboxrun [OPTIONS] -- COMMAND [ARG...]",
        description="Run COMMAND on a private view of the repository. Its changes land only if the policy allows all.",
        allow_abbrev=False,
    )
    add = options.add_argument
    add("--policy", metavar="FILE", help="a path, or the name of your own or a shipped policy (default: default)")
    add("--allow-host", metavar="HOST", action="append", default=[], help="let the default policy reach this host")
    add("--repo", metavar="DIR", help="default: the git top level, else the current folder")
    add("--review", action="store_true", help="hold the changes for a person, even when they pass")
    add("--report", metavar="FILE", help="write the JSON report, on every outcome")
    add("--user", metavar="ID", help="on whose behalf (default: your login name)")
    add("--profile", metavar="NAME", help="narrow the policy by one of its profiles")
    add("--task", metavar="NAME", help="a security finding locks this task until `sandboxrun unlock`")
    add("--parent", metavar="RUN", help="run as its delegate, under no more than its policy")
    add("--label", metavar="KEY=VALUE", type=_label, action="append", default=[], help="for the report and the audit")
    add("--env-file", metavar="FILE", help="adds to sandboxrun's own environment, not to the command's")
    add("--workspace", choices=("auto", "overlay", "copy"), default="auto")
    add("--isolation", choices=("auto", "bwrap", "landlock"), default="auto")
    add("--quiet", action="store_true", help="print nothing when the run lands or changes nothing")
    return options


def run_form(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    argv, screen = tuple(arguments[split + 1 :]), Screen(2, os.environ)
    try:
        options = parser().parse_args(arguments[:split])
    except UsageError as error:
        _report_bad_usage(arguments[:split], with_error(Report(command=Program(argv)), error))
        raise
    report_file = ReportFile(options.report) if options.report else None

    interrupts = _forward_signals()
    request = Request(
        caller=this_process(options.repo, quiet=options.quiet),
        argv=argv,
        policy=options.policy,
        allow_hosts=tuple(options.allow_host),
        review=options.review,
        user=options.user,
        profile=options.profile,
        task=options.task,
        parent=options.parent,
        labels=dict(options.label),
        env_file=options.env_file,
        workspace=options.workspace,
        isolation=options.isolation,
        interrupts=interrupts,
    )
    report = run(request)
    interrupts.is_heard = False
    is_aloud = bool(report.exit_code) or not options.quiet
    announce(screen, report, has_summary=is_aloud, has_annotations=is_aloud)
    if options.review and report.outcome == "held" and screen.is_terminal and os.isatty(0):
        from sandboxrun.cli.review import review

        report = review(screen, request.caller, report)
    if report_file:
        report_file.write(report)
    return report.exit_code


def _report_bad_usage(arguments: list[str], report: Report) -> None:
    only_report = _Parser(add_help=False, allow_abbrev=False)
    only_report.add_argument("--report")
    if path := only_report.parse_known_args(arguments)[0].report:
        ReportFile(path).write(report)


def _forward_signals() -> Interrupts:
    interrupts = Interrupts()

    def handle(number: int, _: object) -> None:
        if not interrupts.is_heard:
            raise SystemExit(128 + number)
        interrupts.send(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle)
    return interrupts
