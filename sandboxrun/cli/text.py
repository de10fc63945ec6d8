"""Writing to a terminal, in such a way that text from a run or a user cannot control it."""

import os
import re
from collections.abc import Mapping

from sandboxrun.errors import HostError
from sandboxrun.linux.libc import write_all

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "dim": 2, "bold": 1}


def escape(text: str) -> str:
    """Return the text as one printable line, with escape sequences for all other characters."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _spelled(character) for character in text)


def escape_for_github(text: str) -> str:
    """Respell `##[`, which GitHub's runner obeys anywhere in a line. The new spelling means the same in JSON."""
    return text.replace("##[", "#\\u0023[")


def quote(word: str) -> str:
    """Quote a word for a shell. Unlike `shlex.quote`, this leaves letters outside ASCII unquoted."""
    return word if re.fullmatch(r"[\w@%+=:,./-]+", word) else "'" + word.replace("'", "'\\''") + "'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Screen:
    def __init__(self, fd: int, environ: Mapping[str, str] = os.environ) -> None:
        self._fd = fd
        self.is_github = environ.get("GITHUB_ACTIONS") == "true"
        self.is_terminal = os.isatty(fd)
        self.has_colour = self.is_terminal and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"

    def paint(self, text: str, colour: str) -> str:
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if self.has_colour else text

    def say(self, *lines: str, end: str = "\n") -> None:
        """Write the lines, which must be escaped already."""
        text = "".join(line + end for line in lines)
        self.write(escape_for_github(text) if self.is_github else text)

    def write(self, text: str) -> None:
        """Write the text. A lost message changes no outcome, but data that cannot be written is an error."""
        try:
            write_all(self._fd, text.encode())
        except OSError as error:
            if self._fd == 1 and not isinstance(error, BrokenPipeError):
                raise HostError(f"cannot write the output: {error.strerror}", "send it elsewhere") from None


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
