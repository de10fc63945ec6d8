"""The verdict on a change set: what would land, what is left behind, and every finding."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs.paths import ancestors, join, name_of, parent_of, relative_to, resolve
from sandboxrun.judge import builtin
from sandboxrun.judge.changes import Change, ChangeSet, Creation, Entry, link_text
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.paths import Facts, PathJudge, PathStatus, judge_touches
from sandboxrun.judge.rules import Rules

_CONTROL = "[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BARE_PARTS = ("/HEAD", "/objects", "/refs", "/commondir", "/config")
_OUTSIDE = "which is outside the repository"


class Verdict(Struct, frozen=True):
    changes: tuple[Change, ...] = ()  # what lands, if no finding refuses or holds it
    discarded: tuple[Change, ...] = ()  # kept with the run
    litter: tuple[Change, ...] = ()  # deleted when the run ends
    left_behind: dict[str, bool] = {}  # the discarded paths that someone may miss, and whether `apply` may land each
    findings: tuple[Finding, ...] = ()
    undone: tuple[str, ...] = ()  # touched, with no change left
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    creations: dict[str, tuple[Creation, ...]] = {}  # by the ledger account that they are charged to


def merged(verdict: Verdict, commits: Verdict) -> Verdict:
    """Add what was found in some commits to a verdict. A file that both create, or both warn of, counts once."""
    warned = {(finding.rule, finding.path) for finding in verdict.findings if finding.action == "warn"}
    findings = (each for each in commits.findings if each.action != "warn" or (each.rule, each.path) not in warned)
    creations = {}
    for account in verdict.creations | commits.creations:
        both = (*commits.creations.get(account, ()), *verdict.creations.get(account, ()))
        creations[account] = tuple({creation.path: creation for creation in both}.values())
    checked = tuple(dict.fromkeys((*verdict.checked, *commits.checked)))
    return replace(verdict, findings=(*verdict.findings, *findings), checked=checked, creations=creations)


def judge(rules: Rules, facts: Facts, change_set: ChangeSet) -> Verdict:
    if change_set.moves and facts.harmless:
        moved = (change.path for change in change_set.changes if change_set.origin_of(change.path) in facts.harmless)
        facts = replace(facts, harmless={*facts.harmless, *moved})
    paths = PathJudge(rules, replace(facts, left_out=change_set.left_out), _new_virtualenvs(change_set))
    statuses, findings = {}, {}
    for change in change_set.changes:
        was_dir = change.before is not None and change.before.kind == "dir"
        # A link can stand in for a folder, so the rules on folders apply to it too.
        is_dir = was_dir or (change.after is not None and change.after.kind in ("dir", "symlink"))
        statuses[change.path] = status = paths.status(change.path, is_dir)
        if finding := paths.forbidden(change.path, is_dir, status):
            findings[change.path] = finding
    left = _discarded_paths(change_set, statuses, findings)
    landing = [change for change in change_set.changes if change.path not in left]
    dropped = [change for change in change_set.changes if change.path in left]
    kept = {change.path for change in dropped if statuses[change.path].discard != "litter"}
    kept.update([folder for path in kept for folder in ancestors(path)])
    parents = {parent_of(change.path) for change in landing}
    found = [*change_set.findings, *findings.values()]
    for change in landing:
        if change.path in findings:
            continue
        if (
            change_set.origin_of(change.path) or change.path
        ) in facts.masked and change.path not in change_set.moved_along:
            found.append(
                Finding("builtin.masked", "hold", "it holds a credential, so a change needs review", change.path)
            )
        if change.path in change_set.moved_along:
            found += _moved_findings(paths, change, change_set.origin_of(change.path))
        else:
            found += _change_findings(paths, change, statuses[change.path], change.path in parents)
    found += _final_tree_findings(paths, landing, change_set.moved_along)
    touches = {touch.path: touch for touch in change_set.touches}
    undone = tuple(path for path in touches if path not in statuses)
    for finding in judge_touches(paths, (touches[path] for path in undone), touches):
        found.append(replace(finding, message=f"touched, then undone: {finding.message}"))
    return Verdict(
        changes=tuple(landing),
        left_behind=_work_among(paths, dropped, statuses),
        discarded=tuple(change for change in dropped if change.path in kept),
        litter=tuple(change for change in dropped if change.path not in kept),
        findings=tuple(found),
        undone=undone,
    )


def _new_virtualenvs(change_set: ChangeSet) -> frozenset[str]:
    """Return the folders that the run made into virtualenvs. A pyvenv.cfg without an interpreter makes none."""
    mark, changes, touches = "/" + builtin.VIRTUALENV_MARK, change_set.changes, change_set.touches
    marked = {change.path.removesuffix(mark) for change in changes if change.path.endswith(mark) and change.after}
    once_marked = {touch.path.removesuffix(mark) for touch in touches if touch.path.endswith(mark)}
    if not (marked or once_marked):
        return frozenset()
    written = {change.path for change in changes if change.after}
    gone = {touch.path for touch in touches if touch.is_new} - written
    real = (folder for folder in marked if f"{folder}/bin/python" in written)
    return frozenset(real) | {folder for folder in once_marked if folder in gone}


def _work_among(paths: PathJudge, dropped: Sequence[Change], statuses: dict[str, PathStatus]) -> dict[str, bool]:
    """Return the outermost discarded paths that hold more than caches, each with whether the policy allows it."""
    kept = {
        change.path: change
        for change in dropped
        if statuses[change.path].discard in (None, "ignored", "listed", "hidden")
    }
    work = {}
    for change in dropped:
        status = statuses[change.path]
        is_installed = status.discard == "installed" and "env" in name_of(status.virtualenv or "").lower()
        if change.after and change.kind != "dir" and status.discard not in ("litter", "git") and not is_installed:
            top = next((kept[p] for p in reversed([*ancestors(change.path)]) if p in kept), change)
            if not any(map(builtin.is_cache, relative_to(change.path, parent_of(top.path)).split("/"))):
                work[top.path] = not (statuses[top.path].hidden or paths.not_allowed(top.path, top.kind == "dir"))
    return _by_ignored_folder(paths, work)


def _by_ignored_folder(paths: PathJudge, work: dict[str, bool]) -> dict[str, bool]:
    """Put the outermost ignored folder in place of several paths in it, if the policy says the same of them all."""
    groups: dict[str, dict[str, bool]] = {}
    for path, is_allowed in work.items():
        ignored = (folder for folder in reversed([*ancestors(path)]) if paths.status(folder, True).discard == "ignored")
        groups.setdefault(next(ignored, path), {})[path] = is_allowed
    collapsed: dict[str, bool] = {}
    for folder, group in groups.items():
        is_uniform = len(group) > 1 and len(set(group.values())) == 1
        collapsed |= {folder: all(group.values())} if is_uniform else group
    return collapsed


def _moved_findings(paths: PathJudge, change: Change, origin: str | None) -> Iterator[Finding]:
    """Judge one end of a file of the user's that moves with its folder. Only its new place can be a reason to hold."""
    if finding := paths.not_allowed(change.path, change.kind == "dir"):
        yield finding
    elif origin and change.kind != "dir":
        is_link = change.kind == "symlink"
        old, new = (paths.held(path, is_link, paths.status(path, is_link)) for path in (origin, change.path))
        if new and not old:
            yield new


def _discarded_paths(change_set: ChangeSet, statuses: dict[str, PathStatus], refused: dict[str, Finding]) -> set[str]:
    """Return the discarded paths, adjusted so that the remaining changes form a tree that can land."""
    changes = change_set.changes
    left = {path for path, status in statuses.items() if status.discard and path not in refused}
    left -= {path for path in change_set.moved_along if path in left and statuses[path].discard != "hidden"}
    if not (left or change_set.left_out):
        return left
    # Caches go with their deleted folder, and everything goes with a folder that becomes a file.
    gone = {
        change.path: change.after is not None
        for change in changes
        if change.before and change.before.kind == "dir" and change.path not in left
        if change.after is None or change.after.kind != "dir"
    }
    for path in list(left) if gone else ():
        replaced = [gone[folder] for folder in ancestors(path) if folder in gone]
        if statuses[path].hidden:
            continue
        if any(replaced) or (replaced and statuses[path].discard == "litter"):
            left.remove(path)
    holds_left = {parent_of(folder) for folder in change_set.left_out}  # even one that was removed again
    holds_landing: set[str] = set()
    for change in reversed(changes):
        path = change.path
        if change.op == "add" and path in holds_landing and not statuses[path].hidden:
            left.discard(path)
        elif change.op != "modify" and path in holds_left and path not in refused:
            left.add(path)
        (holds_left if path in left else holds_landing).add(parent_of(path))
    return left


def _change_findings(paths: PathJudge, change: Change, status: PathStatus, has_content: bool) -> Iterator[Finding]:
    path, before, after = change.path, change.before, change.after
    if after and after.kind == "special":
        yield Finding("builtin.special", "refuse", "a device, FIFO or socket", path)
    if after and not before and not path.isprintable() and re.search(_CONTROL, path):
        yield Finding("builtin.name", "refuse", "a name with a control character", path)
    if status.discard and not after:
        return
    kinds = {before.kind == "dir", after.kind == "dir"} if before and after else {change.kind == "dir"}
    is_parent = not before and True in kinds and _is_parent(paths.rules, path, has_content)
    for is_dir in () if is_parent else kinds:
        if finding := paths.not_allowed(path, is_dir):
            yield finding
            return
    if False in kinds and (finding := paths.held(path, change.kind == "symlink", status)):
        yield finding


def _is_parent(rules: Rules, folder: str, has_content: bool) -> bool:
    """Tell whether a new folder is needed as the parent of an allowed path.

    A pattern with a wildcard could lead through any folder, so an empty folder counts only if a pattern names it.
    """
    is_named = any(literal.startswith(folder + "/") for literal in rules.allow[0].literals)
    return (has_content or is_named) and rules.may_be_parent(folder)


def _final_tree_findings(paths: PathJudge, changes: Iterable[Change], moved_along: Container[str]) -> Iterator[Finding]:
    """Yield the findings on links and bare repositories, which depend on the whole tree as it would be."""
    after = {change.path: change.after for change in changes}

    def lookup(path: str) -> Entry | None:
        return after[path] if path in after else paths.facts.lookup(path)

    for path, entry in after.items():
        if entry and path in moved_along and entry.content.startswith("/"):
            continue  # a link of the user's own, such as a virtualenv's interpreter, that leads where it did before
        if entry and entry.kind == "symlink" and (fault := _link_fault(paths, lookup, path)):
            yield Finding("builtin.symlink", "refuse", f"a link to {entry.content}, {fault}", path)
        if entry and f"/{path}".endswith(_BARE_PARTS):
            folder = parent_of(path)
            head, objects, refs, commondir = (lookup(join(folder, part[1:])) for part in _BARE_PARTS[:4])
            if head and ((objects and refs) or commondir) and not paths.rules.allow[0].spells_out(path, folder):
                message = "part of a bare repository, whose configuration git would obey"
                yield Finding("builtin.held", "hold", message, path)


def _link_fault(paths: PathJudge, lookup: Callable[[str], Entry | None], link: str) -> str | None:
    resolution = resolve(name_of(link), lambda path: link_text(lookup(path)), paths.facts.root, parent_of(link))
    for path in resolution.visited[1:]:
        if builtin.is_too_deep(path):
            return _OUTSIDE
        status = paths.status(path, True)
        if status.hidden or path in paths.facts.hidden:
            return "which is hidden"
        if status.discard == "git" or paths.forbidden(path, True, status):
            return "which may not be written"
    return _OUTSIDE if resolution.path is None and not resolution.is_loop else None
