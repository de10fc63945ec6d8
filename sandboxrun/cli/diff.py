"""Showing a run's changes as a patch, or as counts of lines."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO
lazy import subprocess

from msgspec import Struct

from sandboxrun.cli.text import Screen, count, escape
from sandboxrun.store.patch import FileDiff, hunks, patch_lines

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


def _for_terminal(screen: Screen, line: bytes) -> bytes:
    text = escape(os.fsdecode(line[:-1]).expandtabs())
    colour = _COLOURS.get(text[:1], "bold")
    return ((screen.paint(text, colour) if colour else text) + "\n").encode()


@contextmanager
def _output(fd: int, is_terminal: bool) -> Iterator[IO[bytes]]:
    if not (pager := is_terminal and os.environ.get("PAGER", shutil.which("less") or "")):
        with open(fd, "wb", closefd=False) as output:
            yield output
        return
    environ = {"LESS": "FRX"} | dict(os.environ)
    with subprocess.Popen(pager, shell=True, stdin=subprocess.PIPE, stdout=fd, env=environ) as process:
        assert process.stdin
        yield process.stdin
