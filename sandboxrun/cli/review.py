"""`--review` on a terminal: asking at once what to do with a held run."""

import signal
import termios

from sandboxrun.cli.diff import show_diff
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen
from sandboxrun.pipeline.afterwards.apply import Choice, apply
from sandboxrun.pipeline.afterwards.cleanup import drop
from sandboxrun.pipeline.afterwards.diff import file_diffs
from sandboxrun.pipeline.afterwards.kept import open_kept
from sandboxrun.pipeline.request import Caller
from sandboxrun.store.report import Report


def review(screen: Screen, caller: Caller, report: Report) -> Report:
    """No answer keeps the run."""
    run = str(report.run)
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed for the command is no answer
    while True:
        answer = _ask(screen)
        if answer in ("a", "apply"):
            report = apply(caller, run, Choice())
            screen.say(*summary(screen, report))
            return report
        if answer in ("v", "view", "diff"):
            with open_kept(caller, run) as kept:
                show_diff(file_diffs(caller, kept), 2)
        elif answer in ("d", "drop"):
            screen.say(f"sandboxrun: dropped run {drop(caller, run)}")
            return report
        elif answer in ("k", "keep", ""):
            screen.say(f"sandboxrun: kept run {run}")
            return report


def _ask(screen: Screen) -> str:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    screen.say("[a]pply, [v]iew the diff, [k]eep for later, or [d]rop? ", end="")
    try:
        return input().strip().lower()
    except (EOFError, KeyboardInterrupt):
        screen.say("")
        return ""
