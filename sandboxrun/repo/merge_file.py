"""Merging three versions of a text with `git merge-file`."""

import codecs
import re

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from sandboxrun.repo.plain import plain_git

_SNIFFED_BYTES = 8000  # git calls a file binary if it finds a NUL among these
_MAX_CONFLICTS = 127  # the exit code counts them up to this


class Versions(Struct, frozen=True):
    base: bytes
    host: bytes
    run: bytes

    @property
    def is_text(self) -> bool:
        return not any(b"\0" in text[:_SNIFFED_BYTES] for text in astuple(self))


class MergedText(Struct, frozen=True):
    content: bytes
    has_markers: bool = False


def merge_text(git: str, versions: Versions, run_id: str, *, union: bool, encoding: str | None) -> MergedText | None:
    """Merge the versions, with conflict markers where they overlap. Return None if they are not text.

    `git` is the program's path, and `encoding` is the file's working-tree-encoding.
    """
    if encoding and not versions.is_text:
        return _merge_wide_text(git, versions, run_id, union, encoding)
    if not versions.is_text:
        return None
    with plain_git(git, asdict(_with_line_ends_of_sides(versions))) as plain:

        def merge_file(*options: str) -> bytes:
            labels = ("-L", "repository", "-L", "base", "-L", f"run {run_id}")
            arguments = ("merge-file", "--stdout", *labels, *options, "host", "base", "run")
            return plain.git(*arguments, codes=tuple(range(_MAX_CONFLICTS + 1)))

        # Markers that are longer than any row of such characters in the texts cannot be mistaken for content.
        rows = re.findall(rb"(?m)^[<|=>]+", b"\n".join(astuple(versions)))
        size = max([7, *map(len, rows)]) + 1
        merged = merge_file(f"--marker-size={size}")
        if union and b"<" * size + b" repository" in merged:
            merged = _with_both_additions(merge_file(f"--marker-size={size}", "--diff3"), size)
    content, markers = re.subn(rb"(?m)^([<=>])\1{%d}" % (size - 1), lambda found: found[1] * 7, merged)
    return MergedText(content, bool(markers))


def _with_both_additions(marked: bytes, size: int) -> bytes:
    """Resolve each conflict in which both sides only added lines. Git's --union would bring deleted lines back too."""
    start, base, middle, end = (re.escape(mark * size) + rb"[^\n]*\n" for mark in (b"<", b"|", b"=", b">"))

    def resolve(hunk: re.Match[bytes]) -> bytes:
        if hunk["base"]:
            return hunk.string[hunk.start() : hunk.end("host")] + hunk.string[hunk.end("base") : hunk.end()]
        shorter, longer = sorted((hunk["host"], hunk["run"]), key=len)
        lines = iter(longer.splitlines())
        return longer if all(line in lines for line in shorter.splitlines()) else hunk["host"] + hunk["run"]

    pattern = rb"(?ms)^%s(?P<host>.*?)^%s(?P<base>.*?)^%s(?P<run>.*?)^%s" % (start, base, middle, end)
    return re.sub(pattern, resolve, marked)


def _with_line_ends_of_sides(versions: Versions) -> Versions:
    """Give the base the line ends that both sides have. A base from git may have others than the clean file had."""
    plain = versions.base.replace(b"\r\n", b"\n")
    sides = versions.host + versions.run
    if b"\r\n" not in sides:
        return replace(versions, base=plain)
    if sides.count(b"\r\n") == sides.count(b"\n"):
        return replace(versions, base=plain.replace(b"\n", b"\r\n"))
    return versions


def _merge_wide_text(git: str, versions: Versions, run_id: str, union: bool, encoding: str) -> MergedText | None:
    """Merge UTF-16 or UTF-32 as UTF-8. A byte order mark is merged as text, so it stays as the user has it."""
    codec = encoding.upper().removesuffix("-BOM")
    if not codec.endswith(("LE", "BE")):
        codec += "LE" if versions.host.startswith(codecs.BOM_UTF16_LE) else "BE"
    try:
        base, host, run = (text.decode(_byte_order(text, codec)) for text in astuple(versions))
        merged = merge_text(
            git, Versions(base.encode(), host.encode(), run.encode()), run_id, union=union, encoding=None
        )
    except LookupError, UnicodeError:
        return None
    return merged and replace(merged, content=merged.content.decode().encode(codec))


def _byte_order(text: bytes, codec: str) -> str:
    """Return the codec for one version. Git may write a file in another byte order than the user's editor."""
    return next((codec[:-2] + end for end in ("LE", "BE") if text.startswith("\ufeff".encode(codec[:-2] + end))), codec)
