"""The run form: `sandboxrun [OPTIONS] -- COMMAND`."""

import os
from typing import Any

from sandboxrun.admission.admit import Request
from sandboxrun.cli.caller import error_report, this_process
from sandboxrun.cli.output import ReportFile, announce
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen
from sandboxrun.errors import UsageError
from sandboxrun.pipeline.run import run
lazy from sandboxrun.cli.options import read_options
lazy from sandboxrun.cli.review import review


def run_form(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    argv, screen = tuple(arguments[split + 1 :]), Screen(2)
    options: dict[str, Any] = {}
    if split:
        options = read_options(arguments[:split], argv)
    report_file = ReportFile(options.pop("report")) if "report" in options else None
    is_quiet = options.pop("quiet", False)
    try:
        caller = this_process(options.pop("repo", None), quiet=is_quiet)
    except UsageError as error:
        if report_file:
            report_file.write(error_report((), error))
        raise
    request = Request(caller=caller, argv=argv, **options)
    report = run(request)
    if report_file:  # now, since a signal or a closed terminal may cut the rest short
        report_file.write(report)
    is_shown = bool(report.exit_code) or not is_quiet
    announce(
        screen, report, summary(screen, report, shown=caller.on_screen) if is_shown else (), has_annotations=is_shown
    )
    if request.review and report.outcome == "held" and screen.is_terminal and os.isatty(0):
        held, report = report, review(screen, request.caller, report)
        if report_file and report is not held:
            report_file.write(report)
    return report.exit_code
