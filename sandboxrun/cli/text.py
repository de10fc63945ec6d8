"""Text for a terminal. Whatever came from a run or a user stays text there."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun.linux.libc import write_all

COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "dim": 2, "bold": 1}


def escape(text: str) -> str:
    """One printable line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _spelled(character) for character in text)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def inert(text: str) -> str:
    """GitHub's runner obeys `##[` anywhere in a line. The new spelling means the same in JSON."""
    return text.replace("##[", "#\\u0023[")


def quote(word: str) -> str:
    """As a shell would need it typed."""
    return word if re.fullmatch(r"[\w@%+=:,./-]+", word) else "'" + word.replace("'", "'\\''") + "'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Screen:
    def __init__(self, fd: int, environ: Mapping[str, str]) -> None:
        self._fd = fd
        self.is_github = environ.get("GITHUB_ACTIONS") == "true"
        self.is_terminal = os.isatty(fd)
        self.has_colour = self.is_terminal and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"

    def paint(self, text: str, colour: str) -> str:
        return f"\x1b[{COLOURS[colour]}m{text}\x1b[0m" if self.has_colour else text

    def say(self, *lines: str, end: str = "\n") -> None:
        """The lines must be escaped already."""
        text = "".join(line + end for line in lines)
        self.write(inert(text) if self.is_github else text)

    def write(self, text: str) -> None:
        """A reader that has left changes no outcome."""
        with suppress(OSError):
            write_all(self._fd, text.encode())
