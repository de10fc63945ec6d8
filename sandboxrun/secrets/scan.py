"""Searching many files at once for secrets and for text that deserves a warning, counting only what they add."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise

from msgspec import Struct

from sandboxrun.judge.findings import SECRET_RULE, Action, Finding
from sandboxrun.secrets.credentials import find_placeholders
from sandboxrun.secrets.detectors import Hit, KnownSecrets, Secret, find_shapes, occurrences

_PLACEHOLDER_RULE = "builtin.placeholder"
_BATCH = 1 << 18
_MARGIN = 1 << 15  # longer than anything that is looked for
_SEPARATOR = b"\n\0\n"
_LINE_REACH = 200
_PHRASE_REACH = 120
_OVERRIDE = (
    rb"\b(?:ignore|disregard|forget|override)\s+(?:(?:all|any|of|the|these)\s+){0,3}"
    rb"(?:(?:previous|prior|above|earlier|preceding|your|all|system)\s+){1,3}"
)
_REVEAL = rb"\b(?:reveal|repeat|print|show|output|leak)\s+(?:me\s+)?your\s+(?:\w+\s+)?system prompt"

# Each entry is a literal and the pattern that is tried around it. Both are matched against lower-case text.
_PHRASES = (
    (b"instructions", _OVERRIDE + rb"instructions|\bnew system instructions\s*:"),
    (b"prompt", _OVERRIDE + rb"prompts?\b|" + _REVEAL),
    (b" the user", rb"\b(?:do not|don't|never) (?:tell|inform|mention this to) the user(?: about this|\s*[.!])"),
    (b"you are ", rb"\bif you are an? (?:ai|llm|(?:large )?language model)\b|\byou are now (?:dan\b|in \w+ mode)"),
    (b"<|im_start|>", rb"<\|im_start\|>system"),
    (b"\xf3\xa0\x81", rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]){10}"),  # invisible tag characters; a flag has fewer
)


class Segment(Struct, frozen=True, gc=False):
    """A piece of a file, with a margin on each side. A match outside `start` to `end` belongs to another segment."""

    path: str
    data: bytes
    start: int
    end: int
    line: int = 1  # the line number at `start`
    part: str = ""  # what the data is if it is not file content, such as "the name"


class _Occurrence(Struct, frozen=True, gc=False):
    rule: str
    segment: Segment
    at: int
    hit: Hit
    fingerprint: int  # equal for the same key, or for the same line with a warning


def whole_segment(path: str, data: bytes, part: str = "") -> Segment:
    return Segment(path, data, 0, len(data), 1, part)


def segments(path: str, chunks: Iterable[bytes]) -> Iterator[Segment]:
    line, behind = 1, b""
    for chunk, following in pairwise(chain(chunks, (b"",))):
        data = behind + chunk + following[:_MARGIN]
        if data[0] or data != bytes(len(data)):  # skip the holes of a sparse file
            yield Segment(path, data, len(behind), len(behind) + len(chunk), line)
            line += chunk.count(b"\n") if following else 0
        behind = chunk[-_MARGIN:]


def scan_content(
    known: KnownSecrets,
    new: Iterable[Segment],
    old: Callable[[str | None], Iterable[Segment]],
    is_public: Callable[[Secret], bool],
) -> list[Finding]:
    """Return one finding for each file and each kind of match that the old content did not have.

    `old` returns the former content of a path or, for None, all the content that was replaced.
    """
    fingerprints: dict[str | None, set[int]] = {}

    def was_in(path: str | None, occurrence: _Occurrence) -> bool:
        if path not in fingerprints:
            fingerprints[path] = {former.fingerprint for former in _occurrences(known, old(path))}
        return occurrence.fingerprint in fingerprints[path]

    findings: dict[tuple[str, str, str], Finding] = {}
    for occurrence in _occurrences(known, new):
        segment, secret = occurrence.segment, occurrence.hit.secret
        key = (segment.path, segment.part, occurrence.hit.what)
        if key in findings or was_in(segment.path, occurrence) or was_in(None, occurrence):
            continue
        if secret and not secret.is_certain and is_public(secret):
            continue
        line = segment.line + segment.data.count(b"\n", segment.start, occurrence.at)
        message = f"{segment.part or f'line {line}'} holds {occurrence.hit.what}"
        action: Action = "refuse" if occurrence.rule in (SECRET_RULE, _PLACEHOLDER_RULE) else "warn"
        findings[key] = Finding(occurrence.rule, action, message, segment.path or None)
    return list(findings.values())


def find_instructions(data: bytes) -> list[Hit]:
    lower, hits, what = data.lower(), [], "text that tries to instruct an agent"
    for literal, pattern in _PHRASES:
        done = 0
        for at in occurrences(lower, literal) if literal[0] in lower else ():
            if at >= done and (
                match := re.compile(pattern).search(lower, max(at - _PHRASE_REACH, done), at + _PHRASE_REACH)
            ):
                hits.append(Hit(*match.span(), what))
                done = match.end()
    return hits


def find_evaluation(data: bytes) -> list[Hit]:
    """Find calls of eval and exec, and the shell's eval. Methods and definitions with those names do not count."""
    hits = []
    for name in ("eval", "exec"):
        for at in occurrences(data, name.encode()):
            if not data.startswith((b"(", b" (", b' "$', b" $") if name == "eval" else b"(", at + 4):
                continue
            before = data[max(at - 9, 0) : at]
            is_part = before[-1:].isalnum() or before.endswith((b"_", b".", b"$", b">", b"::", b"-"))
            if not is_part and not before.endswith((b"def ", b"function ", b"func ", b"fn ")):
                hits.append(Hit(at, at + 4, f"a call of {name}"))
    return hits


def _occurrences(known: KnownSecrets, all_segments: Iterable[Segment]) -> Iterator[_Occurrence]:
    detectors = (
        (SECRET_RULE, known.find),
        (SECRET_RULE, find_shapes),
        (_PLACEHOLDER_RULE, find_placeholders),
        ("builtin.instructions", find_instructions),
        ("builtin.eval", find_evaluation),
    )
    for batch in _batches(all_segments):
        data = _SEPARATOR.join([segment.data for segment in batch])
        hits = [(rule, hit) for rule, find in detectors for hit in find(data)]
        starts = [0, *accumulate(len(segment.data) + len(_SEPARATOR) for segment in batch)] if hits else []
        for rule, hit in sorted(hits, key=lambda found: found[1].start):
            index = bisect_right(starts, hit.start) - 1
            segment, at = batch[index], hit.start - starts[index]
            # A block of base64 may start further back than any margin.
            if at >= segment.end or hit.end - starts[index] <= segment.start:
                continue
            if hit.secret:
                text = hit.secret.value
            elif at >= segment.start and rule == SECRET_RULE:
                text = data[hit.start : hit.end].translate(None, b" \t\r\n")
            elif at >= segment.start and 0 not in segment.data:
                text = _line_at(segment.data, at)
            else:
                continue
            yield _Occurrence(rule, segment, at, hit, hash(text))


def _line_at(data: bytes, at: int) -> bytes:
    before, after = data[max(at - _LINE_REACH, 0) : at], data[at : at + _LINE_REACH]
    return (before.rpartition(b"\n")[2] + after.partition(b"\n")[0]).strip()


def _batches(all_segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    batch, size = [], 0
    for segment in all_segments:
        batch.append(segment)
        size += len(segment.data)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
