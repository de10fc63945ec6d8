"""What one attempt hands to the next."""

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.judge.changes import Change, ChangeSet

FEEDBACK_FILE = "/run/sandboxrun/feedback"


class Retry(Struct, frozen=True):
    feedback: str
    files: str  # holds the content of the changes
    changes: tuple[Change, ...]

    def still_fresh(self, change_set: ChangeSet) -> ChangeSet:
        """A carried change was made against the repository as it was then, so an edit since is a conflict."""
        carried = {change.path: change for change in self.changes}
        changes = (
            replace(change, stale=True) if _has_moved_on(carried.get(change.path), change) else change
            for change in change_set.changes
        )
        return replace(change_set, changes=tuple(changes))


def _has_moved_on(then: Change | None, now: Change) -> bool:
    if then is None or now.kind == "dir":
        return False
    versions = {entry and (entry.inode, entry.ctime_ns) for entry in (then.before, now.before)}
    return then.stale or len(versions) > 1
