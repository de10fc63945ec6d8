"""Changes in git's patch format. No git setting or attribute, of the user or of a run, has any effect on them."""

import base64
import difflib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from sandboxrun.repo.blobs import streamed_blob_id
from sandboxrun.repo.git import GitError
from sandboxrun.repo.plain import plain_git

_MAX_TEXT_BYTES = 1 << 24  # beyond this a file is treated as binary, and streamed
# difflib can take quadratic time, so these bound the product of the two sides' line counts.
_MAX_PAIRS_WITH_GIT = 199**2  # from 200 lines on, difflib also ignores repeated lines and so reports too much
_MAX_PAIRS_WITHOUT_GIT = 20_000**2
_BINARY_LINE = 52  # the bytes that one line of a binary patch encodes
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")  # unlike splitlines, this does not break at a carriage return
_NO_NEWLINE = b"\n\\ No newline at end of file\n"


class FileVersion(Struct, frozen=True):
    mode: int  # as git spells it: 0o100644, 0o100755 or 0o120000
    size: int
    chunks: Callable[[], Iterable[bytes]]


class FileDiff(Struct, frozen=True):
    path: str
    old: FileVersion | None
    new: FileVersion | None
    git: str | None = None  # a trusted git program, for comparing large files


def patch_lines(diff: FileDiff, *, with_binary: bool = True) -> Iterator[bytes]:
    old, new = diff.old, diff.new
    names = _quoted(f"a/{diff.path}"), _quoted(f"b/{diff.path}")
    ids = _blob_id(old), _blob_id(new)
    if old and new and (old.mode, ids[0]) == (new.mode, ids[1]):
        return
    yield b"diff --git %s %s\n" % names
    if old and not new:
        yield b"deleted file mode %o\n" % old.mode
    elif new and not old:
        yield b"new file mode %o\n" % new.mode
    elif old and new and old.mode != new.mode:
        yield from (b"old mode %o\n" % old.mode, b"new mode %o\n" % new.mode)
    if ids[0] == ids[1]:
        return
    mode = b" %o" % old.mode if old and new and old.mode == new.mode else b""
    yield b"index %s..%s%s\n" % (*ids, mode)
    lines = hunks(diff)
    if lines is None:
        yield from _binary(new) if with_binary else [b"Binary files differ\n"]
    elif lines:
        end = b"\t\n" if " " in diff.path else b"\n"
        yield b"--- " + (names[0] + end if old else b"/dev/null\n")
        yield b"+++ " + (names[1] + end if new else b"/dev/null\n")
        yield from lines


def hunks(diff: FileDiff) -> list[bytes] | None:
    """Return the lines of a file's hunks, or None for a binary file."""
    old, new = _text(diff.old), _text(diff.new)
    if old is None or new is None:
        return None
    if old == new:
        return []
    pairs = len(old) * len(new)
    if diff.git and pairs > _MAX_PAIRS_WITH_GIT:
        return _hunks_from_git(diff.git, b"".join(old), b"".join(new))
    if pairs > _MAX_PAIRS_WITHOUT_GIT:
        lines = [b"@@ -1,%d +1,%d @@\n" % (len(old), len(new))]
        lines += [b"-" + line for line in old] + [b"+" + line for line in new]
    else:
        lines = list(difflib.diff_bytes(difflib.unified_diff, old, new))[2:]  # without the two file names
    ended = (line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)
    return _LINE.findall(b"".join(ended))


def _hunks_from_git(program: str, old: bytes, new: bytes) -> list[bytes]:
    """Compare two texts that differ, as files with names of ours in a folder that holds nothing else."""
    with plain_git(program, {"old": old, "new": new}) as git:
        output = git.git("diff", "--no-index", "--text", "old", "new", codes=(1,), variables={"GIT_ATTR_NOSYSTEM": "1"})
    if b"\n@@ " not in output:  # git also exits with 1 when it cannot read a file
        raise GitError("diff", git.root, "it printed no hunk")
    output = output[output.index(b"\n@@ ") + 1 :]
    return _LINE.findall(re.sub(rb"(?m)^(@@ .*? @@).*", rb"\1", output))  # without git's guess at a function name


def _text(version: FileVersion | None) -> list[bytes] | None:
    if version and version.size > _MAX_TEXT_BYTES:
        return None
    content = b"".join(version.chunks()) if version else b""
    return None if b"\0" in content else _LINE.findall(content)


def _blob_id(version: FileVersion | None) -> bytes:
    return streamed_blob_id("sha1", version.size, version.chunks()).encode() if version else b"0" * 40


def _binary(version: FileVersion | None) -> Iterator[bytes]:
    yield from (b"GIT binary patch\n", b"literal %d\n" % (version.size if version else 0))
    compressor, pending = zlib.compressobj(1), b""
    for chunk in version.chunks() if version else ():
        pending += compressor.compress(chunk)
        whole = len(pending) - len(pending) % _BINARY_LINE
        yield from _base85(pending[:whole])
        pending = pending[whole:]
    yield from (*_base85(pending + compressor.flush()), b"\n")


def _base85(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _BINARY_LINE):
        part = data[start : start + _BINARY_LINE]
        length = ord("A") + len(part) - 1 if len(part) <= 26 else ord("a") + len(part) - 27
        yield bytes([length]) + base64.b85encode(part, pad=True) + b"\n"


def _quoted(path: str) -> bytes:
    name = os.fsencode(path)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"%s"' % escaped
