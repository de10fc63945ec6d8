"""Reading an env file. Nothing in it is expanded."""

import io

from msgspec import Struct

from sandboxrun.policy.text import CURLY_QUOTES, encoding_of


class EnvText(Struct, frozen=True):
    entries: list[tuple[str, str]]
    unread: list[tuple[int, str]]  # what is not NAME=value, by the line that it starts on


def parse_env(data: bytes) -> EnvText:
    encoding = encoding_of(data)
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")
    text = io.StringIO(text, newline=None).read().replace("\n\ufeff", "\n")  # files that were joined keep their marks
    if (plain := _plain_entries(text)) is not None:
        return EnvText(plain, [])
    from dotenv.parser import parse_stream

    found = EnvText([], [])
    for binding in parse_stream(io.StringIO(text)):
        source = binding.original.string
        is_curly = source.partition("=")[2].lstrip().startswith(tuple(CURLY_QUOTES))
        if binding.key and binding.value is not None and not is_curly and "\0" not in source:
            found.entries.append((binding.key, binding.value))
        elif binding.error or binding.key:
            blank = source.removesuffix(source.lstrip())
            found.unread.append((binding.original.line + blank.count("\n"), source.strip()))
    return found


def _plain_entries(text: str) -> list[tuple[str, str]] | None:
    """None where it takes a real parser, whose import costs more than a whole scan."""
    entries = []
    for line in map(str.strip, text.split("\n")):
        if not line or line[0] == "#":
            continue
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        if not (equals and name.isidentifier()) or any(mark in value for mark in "'\"\\#\0" + CURLY_QUOTES):
            return None
        entries.append((name, value))
    return entries
