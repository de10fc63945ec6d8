"""`write.max_deletes`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sandboxrun.judge.changes import Change
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Limit, Policy

DEFAULT = Limit("write.max_deletes", 50, "50", None)


def deletion_limit(policy: Policy) -> Limit:
    return policy.lowest("write.max_deletes", default=DEFAULT) or DEFAULT


def is_deletion(change: Change) -> bool:
    return change.after is None and change.kind != "dir"


def judge_deletes(limit: Limit, changes: Sequence[Change]) -> Iterator[Finding]:
    """A file whose content arrives under another path was moved. That shows only where both digests are known."""
    gone = Counter(change.before.content for change in changes if change.before and is_deletion(change))
    arrived = Counter(change.after.content for change in changes if change.after and change.after.content)
    if (count := (gone - arrived).total()) > limit.value:
        yield Finding(limit.key, "hold", f"deletes {count:,} files, more than {limit.text}", None, limit.source)
