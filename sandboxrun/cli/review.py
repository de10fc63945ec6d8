"""Showing a run's changes, and asking on a terminal what to do with a held run."""

import os
import shutil
import subprocess
import termios
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from msgspec import Struct

from sandboxrun.caller import Caller
from sandboxrun.cli.summary import summary
from sandboxrun.cli.text import Screen, count, escape
from sandboxrun.errors import Interrupted
from sandboxrun.pipeline.apply import ApplyOptions, apply_run
from sandboxrun.pipeline.kept import drop, open_kept
from sandboxrun.signals import process_interrupts
from sandboxrun.store.diff import file_diffs
from sandboxrun.store.patch import FileDiff, hunks, patch_lines
from sandboxrun.store.runs import Report

_COLOURS = {"+": "green", "-": "red", "@": "cyan", " ": None}


class Stat(Struct, frozen=True):
    path: str
    added: int | None  # None for a binary file
    removed: int | None


def show_diff(diffs: Iterable[FileDiff], fd: int = 1) -> None:
    screen = Screen(fd)
    with suppress(BrokenPipeError), _output(fd, screen.is_terminal) as output:
        for diff in diffs:
            lines = patch_lines(diff, with_binary=not screen.is_terminal)
            output.writelines((_for_terminal(screen, line) for line in lines) if screen.is_terminal else lines)


def stats(diffs: Iterable[FileDiff]) -> list[Stat]:
    found = []
    for diff in diffs:
        lines = hunks(diff)
        added, removed = (None if lines is None else sum(line[:1] == mark for line in lines) for mark in (b"+", b"-"))
        found.append(Stat(diff.path, added, removed))
    return found


def show_stat(diffs: Iterable[FileDiff]) -> None:
    screen, rows = Screen(1), stats(diffs)
    width = min(max((len(escape(row.path)) for row in rows), default=0), 70)

    def amounts(added: int | None, removed: int | None) -> str:
        if added is None:
            return "binary"
        return f"{screen.paint(f'+{added}', 'green')} {screen.paint(f'-{removed}', 'red')}"

    total = amounts(sum(row.added or 0 for row in rows), sum(row.removed or 0 for row in rows))
    lines = (f" {escape(row.path):<{width}} | {amounts(row.added, row.removed)}" for row in rows)
    screen.say(*lines, f" {count(len(rows), 'file')} changed, {total}")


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


def _for_terminal(screen: Screen, line: bytes) -> bytes:
    text = escape(os.fsdecode(line[:-1]).expandtabs())
    colour = _COLOURS.get(text[:1], "bold")
    return ((screen.paint(text, colour) if colour else text) + "\n").encode()


@contextmanager
def _output(fd: int, is_terminal: bool) -> Iterator[IO[bytes]]:
    pager = os.environ.get("PAGER", shutil.which("less") or "") if is_terminal else ""
    if not pager:
        with open(fd, "wb", closefd=False) as output:
            yield output
        return
    environ = {"LESS": "FRX"} | dict(os.environ)
    with subprocess.Popen(pager, shell=True, stdin=subprocess.PIPE, stdout=fd, env=environ) as process:
        assert process.stdin
        yield process.stdin


def _ask(screen: Screen) -> str:
    screen.say("[a]pply, [v]iew the diff, [k]eep for later, or [d]rop? ", end="")
    try:
        process_interrupts().allow()
        return input().strip().lower()
    except (EOFError, Interrupted):
        screen.say("")
        return ""
