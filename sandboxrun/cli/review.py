"""Asking on a terminal what to do with a held run."""

import termios

from sandboxrun.caller import Caller
from sandboxrun.cli.diff import show_diff
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen
from sandboxrun.errors import Interrupted
from sandboxrun.pipeline.apply import ApplyOptions, apply_run
from sandboxrun.pipeline.kept import drop, open_kept
from sandboxrun.signals import process_interrupts
from sandboxrun.store.diff import file_diffs
from sandboxrun.store.runs import Report


def review(screen: Screen, caller: Caller, report: Report) -> Report:
    """Ask whether to apply, view, keep or drop a held run. An empty answer keeps it."""
    run = str(report.run)
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed for the command must not count as an answer
    while True:
        answer = _ask(screen)
        if answer in ("a", "apply"):
            report = apply_run(caller, run, ApplyOptions())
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
    screen.say("[a]pply, [v]iew the diff, [k]eep for later, or [d]rop? ", end="")
    try:
        process_interrupts().allow()
        return input().strip().lower()
    except EOFError, Interrupted:
        screen.say("")
        return ""
