"""Changes in git's patch format. No git runs, so no configuration or attribute that a run wrote has any say."""

import base64
import difflib
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

MAX_TEXT_BYTES = 1 << 24  # beyond this a file is treated as binary, and streamed
_MAX_MATCHED_LINES = 20_000  # matching can take quadratic time
_CONTEXT = 3
_BINARY_LINE = 52


class FileVersion(Struct, frozen=True):
    mode: int  # as git spells it: 0o100644, 0o100755 or 0o120000
    size: int
    chunks: Callable[[], Iterable[bytes]]


class FileDiff(Struct, frozen=True):
    path: str
    old: FileVersion | None
    new: FileVersion | None


def split_retyped(diff: FileDiff) -> list[FileDiff]:
    """To git, a file that becomes a link is deleted and added."""
    if diff.old and diff.new and diff.old.mode >> 12 != diff.new.mode >> 12:
        return [FileDiff(diff.path, diff.old, None), FileDiff(diff.path, None, diff.new)]
    return [diff]


def patch_lines(diff: FileDiff, *, with_binary: bool = True) -> Iterator[bytes]:
    old, new = diff.old, diff.new
    names = _quoted(f"a/{diff.path}"), _quoted(f"b/{diff.path}")
    ids = _blob_id(old), _blob_id(new)
    if old and new and (old.mode, ids[0]) == (new.mode, ids[1]):
        return
    yield b"diff --git %s %s\n" % names
    if not (old and new):
        yield b"deleted file mode %o\n" % old.mode if old else b"new file mode %o\n" % (new.mode if new else 0)
    elif old.mode != new.mode:
        yield from (b"old mode %o\n" % old.mode, b"new mode %o\n" % new.mode)
    if ids[0] == ids[1]:
        return
    yield b"index %s..%s%s\n" % (*ids, b" %o" % old.mode if old and new and old.mode == new.mode else b"")
    lines = hunks(diff)
    if lines is None:
        yield from _binary(new) if with_binary else [b"Binary files differ\n"]
    elif lines:
        end = b"\t\n" if " " in diff.path else b"\n"
        yield b"--- " + (names[0] + end if old else b"/dev/null\n")
        yield b"+++ " + (names[1] + end if new else b"/dev/null\n")
        yield from lines


def hunks(diff: FileDiff) -> list[bytes] | None:
    """None for a binary file."""
    old, new = _text(diff.old), _text(diff.new)
    if old is None or new is None:
        return None
    lines = []
    for group in _groups(old, new):
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        lines.append(b"@@ -%s +%s @@\n" % (_span(old_start, old_end), _span(new_start, new_end)))
        for tag, *bounds in group:
            gone, come = old[bounds[0] : bounds[1]], new[bounds[2] : bounds[3]]
            for mark, part in ((b" ", gone),) if tag == "equal" else ((b"-", gone), (b"+", come)):
                for line in part:
                    ends = line.endswith(b"\n")
                    lines += [mark + line] if ends else [mark + line + b"\n", b"\\ No newline at end of file\n"]
    return lines


def _groups(old: list[bytes], new: list[bytes]) -> list[list[tuple[str, int, int, int, int]]]:
    """difflib's groups, found only in the stretch between the common start and the common end."""
    start = max(_common(old, new) - _CONTEXT, 0)
    tail = max(_common(reversed(old[start + _CONTEXT :]), reversed(new[start + _CONTEXT :])) - _CONTEXT, 0)
    old_end, new_end = len(old) - tail, len(new) - tail
    if min(old_end, new_end) - start > _MAX_MATCHED_LINES:
        return [[("replace", 0, len(old), 0, len(new))]]
    matcher = difflib.SequenceMatcher(None, old[start:old_end], new[start:new_end])
    groups = [
        [(str(tag), a + start, b + start, c + start, d + start) for tag, a, b, c, d in group]
        for group in matcher.get_grouped_opcodes(_CONTEXT)
    ]
    # git takes a hunk with no context after it to be at the file's end. Among repeated lines, that can happen here.
    if groups and ((tail and groups[-1][-1][0] != "equal") or (start and groups[0][0][0] != "equal")):
        head, foot = start + _CONTEXT * bool(start), _CONTEXT * bool(tail)
        middle = ("replace", head, old_end - foot, head, new_end - foot)
        return [[("equal", start, head, start, head), middle, ("equal", middle[2], old_end, middle[4], new_end)]]
    return groups


def _common(old: Iterable[bytes], new: Iterable[bytes]) -> int:
    count = 0
    for one, other in zip(old, new, strict=False):
        if one != other:
            break
        count += 1
    return count


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _text(version: FileVersion | None) -> list[bytes] | None:
    if version and version.size > MAX_TEXT_BYTES:
        return None
    content = b"".join(version.chunks()) if version else b""
    return None if b"\0" in content else re.findall(rb"[^\n]*\n|[^\n]+", content)


def _blob_id(version: FileVersion | None) -> bytes:
    if version is None:
        return b"0" * 40
    digest = hashlib.sha1(b"blob %d\0" % version.size)
    for chunk in version.chunks():
        digest.update(chunk)
    return digest.hexdigest().encode()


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
