"""The new files that a quota counts."""

from collections.abc import Sequence

from sandboxrun.checks.files import follow, matching
from sandboxrun.checks.runner import field_of
from sandboxrun.fs.paths import name_of, parent_of
from sandboxrun.judge.changes import Change, Creation
from sandboxrun.policy.items import Quota
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.patterns import AllowPatterns
from sandboxrun.policy.schema import Policy
from sandboxrun.workspace.states import TreeState


def find_creations(
    policy: Policy, before: TreeState, after: TreeState, changes: Sequence[Change]
) -> dict[str, tuple[Creation, ...]]:
    """Return the new files that each `creates` quota counts, by its account."""
    return {
        quota.account: tuple(_creation(quota, after, path) for path in _created(quota.creates, before, after, changes))
        for quota in (rule.value for rule in reversed(policy.quotas))
        if quota.creates
    }


def _creation(quota: Quota, state: TreeState, path: str) -> Creation:
    is_named_by_folder = "*" not in name_of(str(quota.creates))
    name = (is_named_by_folder and name_of(parent_of(path))) or name_of(path)
    return Creation(quota.name, path, name, field_of(state, path, quota.field) if quota.field else None)


def _created(pattern: str, before: TreeState, after: TreeState, changes: Sequence[Change]) -> list[str]:
    """As a reader finds them: through links, and however an accent is stored."""
    new = {c.path for c in changes if c.after and c.kind != "dir" and (not c.before or c.before.kind == "dir")}
    plainly = AllowPatterns([Rule("quotas", pattern)], lambda _: False)
    names = {path: path for path in new if plainly.match(path)}
    for path in sorted(matching(after, [pattern])) if len(names) < len(new) else ():
        folder, _, name = path.rpartition("/")
        if (real := f"{follow(after, folder).path}/{name}".lstrip("/")) in new:
            names.setdefault(real, path)
    links = (change.path for change in changes if change.after and change.kind == "symlink")
    return sorted({*names.values(), *(path for link in links for path in _behind(link, pattern, before, after))})


def _behind(link: str, pattern: str, before: TreeState, after: TreeState) -> list[str]:
    """A link to a folder gives each file there a further name."""
    target = follow(after, link).entry
    if not target or target.kind != "dir":
        return []
    paths = matching(after, [pattern], {link})
    return [path for path in paths if link in follow(after, path).visited and not follow(before, path).entry]
