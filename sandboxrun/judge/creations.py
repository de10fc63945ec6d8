"""The new files that a quota counts."""

from collections.abc import Sequence

from sandboxrun.judge.changes import Change
from sandboxrun.judge.checks.finding import State, matching, resolve
from sandboxrun.policy.patterns import Permitting, Rule


def created(pattern: str, before: State, after: State, changes: Sequence[Change]) -> list[str]:
    """As a reader finds them: through links, and however an accent is stored."""
    new = {c.path for c in changes if c.after and c.kind != "dir" and (not c.before or c.before.kind == "dir")}
    plainly = Permitting([Rule("quotas", pattern)], lambda _: False)
    names = {path: path for path in new if plainly.match(path)}
    for path in sorted(matching(after, [pattern])) if len(names) < len(new) else ():
        folder, _, name = path.rpartition("/")
        if (real := f"{resolve(after, folder).path}/{name}".lstrip("/")) in new:
            names.setdefault(real, path)
    links = (change.path for change in changes if change.after and change.kind == "symlink")
    return sorted({*names.values(), *(path for link in links for path in _behind(link, pattern, before, after))})


def _behind(link: str, pattern: str, before: State, after: State) -> list[str]:
    """A link to a folder gives each file there a further name."""
    target = resolve(after, link).entry
    if not target or target.kind != "dir":
        return []
    paths = matching(after, [pattern], {link})
    return [path for path in paths if link in resolve(after, path).visited and not resolve(before, path).entry]
