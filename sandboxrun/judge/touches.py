"""Touches that left no change behind."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from sandboxrun.judge.changes import Touch
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import Paths


def judge_touches(paths: Paths, touches: Iterable[Touch], every: Mapping[str, Touch]) -> Iterator[Finding]:
    """`every` has all of the run's touches by path, to follow renames."""
    for touch in touches:
        if (finding := _objection(paths, touch)) and not _is_save(paths, touch, every):
            yield finding


def _objection(paths: Paths, touch: Touch) -> Finding | None:
    standing = paths.standing(touch.path, touch.is_dir)
    if finding := paths.forbidden(touch.path, touch.is_dir, standing):
        return finding
    if standing.discard or (touch.is_dir and touch.is_new and paths.rules.may_be_parent(touch.path)):
        return None
    finding = paths.not_allowed(touch.path, touch.is_dir)
    return replace(finding, action="warn") if finding and not paths.rules.refuses_undone else finding


def _is_save(paths: Paths, touch: Touch, touches: Mapping[str, Touch]) -> bool:
    """Whether this was a temporary file, or lay in a temporary folder, renamed onto a path that may be written."""
    folder = touch
    while folder.moved_to is None and (above := touches.get(folder.path.rpartition("/")[0])) and above.is_new:
        folder = above
    touch, seen = folder, set()
    while touch.is_new and touch.moved_to is not None and touch.path not in seen:
        seen.add(touch.path)
        if not touch.moved_to:
            return True  # where it went, the scan judges it
        touch = touches.get(touch.moved_to) or Touch(touch.moved_to, touch.is_dir)
        if not _objection(paths, touch):
            return True
    return False
