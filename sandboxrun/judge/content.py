"""Searching many files at once, and telling what they add from what was there."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise

from msgspec import Struct

from sandboxrun.judge.findings import Action, Finding
from sandboxrun.judge.instructions import find_evaluation, find_instructions
from sandboxrun.judge.secrets import Hit, Known, Secret, find_shapes

SECRET = "builtin.secret"
_BATCH = 1 << 18
_MARGIN = 1 << 15  # longer than anything that is looked for
_GAP = b"\n\0\n"
_LINE_REACH = 200


class Piece(Struct, frozen=True, gc=False):
    """Some of a file. What starts outside `start` to `end` belongs to a neighbour."""

    path: str
    data: bytes
    start: int
    end: int
    line: int = 1  # at `start`
    part: str = ""  # what it is, if not content: "the name"


class Sighting(Struct, frozen=True, gc=False):
    rule: str
    piece: Piece
    at: int
    hit: Hit
    mark: int  # equal for the same key, or for the same line with a warning


def whole(path: str, data: bytes, part: str = "") -> Piece:
    return Piece(path, data, 0, len(data), 1, part)


def pieces(path: str, chunks: Iterable[bytes]) -> Iterator[Piece]:
    line, behind = 1, b""
    for chunk, following in pairwise(chain(chunks, (b"",))):
        data = behind + chunk + following[:_MARGIN]
        if data[0] or data != bytes(len(data)):  # a hole holds nothing
            yield Piece(path, data, len(behind), len(behind) + len(chunk), line)
            line += chunk.count(10) if following else 0
        behind = chunk[-_MARGIN:]


def judge_content(
    known: Known,
    new: Iterable[Piece],
    old: Callable[[str | None], Iterable[Piece]],
    is_visible: Callable[[Secret], bool],
) -> list[Finding]:
    """One finding for each file and kind. `old` gives a path's former content, or for None, all that was replaced."""
    marks: dict[str | None, set[int]] = {}

    def was_in(path: str | None, sighting: Sighting) -> bool:
        if path not in marks:
            marks[path] = {former.mark for former in _sightings(known, old(path))}
        return sighting.mark in marks[path]

    findings: dict[tuple[str, str, str], Finding] = {}
    for sighting in _sightings(known, new):
        piece, secret = sighting.piece, sighting.hit.secret
        key = (piece.path, piece.part, sighting.hit.what)
        if key in findings or was_in(piece.path, sighting) or was_in(None, sighting):
            continue
        if secret and not secret.is_certain and is_visible(secret):
            continue
        line = piece.line + piece.data.count(10, piece.start, sighting.at)
        message = f"{piece.part or f'line {line}'} holds {sighting.hit.what}"
        action: Action = "refuse" if sighting.rule == SECRET else "warn"
        findings[key] = Finding(sighting.rule, action, message, piece.path or None)
    return list(findings.values())


def _sightings(known: Known, all_pieces: Iterable[Piece]) -> Iterator[Sighting]:
    detectors = (
        (SECRET, known.find),
        (SECRET, find_shapes),
        ("builtin.instructions", find_instructions),
        ("builtin.eval", find_evaluation),
    )
    for batch in _batches(all_pieces):
        data = _GAP.join([piece.data for piece in batch])
        hits = [(rule, hit) for rule, find in detectors for hit in find(data)]
        starts = [0, *accumulate(len(piece.data) + len(_GAP) for piece in batch)] if hits else []
        for rule, hit in sorted(hits, key=lambda found: found[1].start):
            index = bisect_right(starts, hit.start) - 1
            piece, at = batch[index], hit.start - starts[index]
            # A block of base64 may start further back than any margin.
            if at >= piece.end or hit.end - starts[index] <= piece.start:
                continue
            if hit.secret:
                yield Sighting(rule, piece, at, hit, hash(hit.secret.value))
            elif at >= piece.start and rule == SECRET:
                yield Sighting(rule, piece, at, hit, hash(data[hit.start : hit.end].translate(None, b" \t\r\n")))
            elif at >= piece.start and 0 not in piece.data:
                yield Sighting(rule, piece, at, hit, hash(_line_at(piece.data, at)))


def _line_at(data: bytes, at: int) -> bytes:
    before, after = data[max(at - _LINE_REACH, 0) : at], data[at : at + _LINE_REACH]
    return (before.rpartition(b"\n")[2] + after.partition(b"\n")[0]).strip()


def _batches(all_pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in all_pieces:
        batch.append(piece)
        size += len(piece.data)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
