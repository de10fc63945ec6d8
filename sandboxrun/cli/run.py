"""The run form: `sandboxrun [OPTIONS] -- COMMAND`."""

import os
import signal
from typing import Any

from sandboxrun.admission.admit import Request
from sandboxrun.cli.caller import error_report, this_process
from sandboxrun.cli.output import ReportFile, announce
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen
from sandboxrun.errors import Interrupted, UsageError
from sandboxrun.pipeline.run import run
from sandboxrun.sandbox.supervisor import Interrupts


def run_form(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    argv, screen = tuple(arguments[split + 1 :]), Screen(2)
    options: dict[str, Any] = {}
    if split:
        from sandboxrun.cli.options import read_options

        options = read_options(arguments[:split], argv)
    report_file = ReportFile(options.pop("report")) if "report" in options else None
    is_quiet, interrupts = options.pop("quiet", False), forward_signals()
    try:
        caller = this_process(options.pop("repo", None), quiet=is_quiet)
    except UsageError as error:
        if report_file:
            report_file.write(error_report((), error))
        raise
    request = Request(caller=caller, argv=argv, interrupts=interrupts, **options)
    report = run(request)
    if report_file:  # now, since a signal or a closed terminal may cut the rest short
        report_file.write(report)
    interrupts.is_supervised = False
    is_shown = bool(report.exit_code) or not is_quiet
    announce(screen, report, summary(screen, report) if is_shown else (), has_annotations=is_shown)
    if request.review and report.outcome == "held" and screen.is_terminal and os.isatty(0):
        from sandboxrun.cli.review import review

        held, report = report, review(screen, request.caller, report)
        if report_file and report is not held:
            report_file.write(report)
    return report.exit_code


def forward_signals() -> Interrupts:
    """Pass signals on to the command while it is supervised. At any other time they raise Interrupted."""
    interrupts = Interrupts()

    def handle(number: int, _: object) -> None:
        if not interrupts.is_supervised:
            raise Interrupted(number)
        interrupts.send(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:  # a signal that is ignored, as under nohup, stays so
            signal.signal(number, handle)
    return interrupts
