"""Saying how a run, or a promotion, ended."""

import os

from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen
from sandboxrun.store.report import Report


def announce(
    screen: Screen, report: Report, *, has_summary: bool, has_annotations: bool = True, asked: str = ""
) -> None:
    if has_summary:
        screen.say(*summary(screen, report, asked=asked))
    if screen.is_github:
        from sandboxrun.cli import github

        github.write_job_summary(screen, report, os.environ)
        if has_annotations:
            github.annotate(screen, report, os.environ)
