"""The two sides of each of a run's changes: its base and the run's version, or what its landing did."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial

from msgspec import Struct

from sandboxrun.caller import Caller
from sandboxrun.errors import PolicyError
from sandboxrun.fs.host import trusted_program
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry, tree_order
from sandboxrun.judge.findings import Finding, rule_info
from sandboxrun.merging.bases import base_of
from sandboxrun.policy.load import named_path, read_layers, read_sources
from sandboxrun.policy.schema import Policy
from sandboxrun.promotion.landed import locate
from sandboxrun.secrets.credentials import masked
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.patch import FileDiff, FileVersion
from sandboxrun.workspace.states import entry_at


class _Side(Struct, frozen=True):
    """One change, with the folder and the path at which its old and its new content are."""

    change: Change
    old: tuple[str, str] | None
    new: tuple[str, str] | None
    has_landed: bool
    origin: str  # its path before its folder was moved


def file_diffs(caller: Caller, kept: KeptRun) -> Iterator[FileDiff]:
    """Yield each changed file, readable until the next is asked for. Warn of those that cannot be shown.

    Of a run that has landed several times this is what still waits or, if nothing does, all its landings together.
    """
    sides: dict[str, tuple[_Side, _Side]] = {}
    for side in (side for part in (*kept.earlier_parts(), kept) for side in _sides(part)):
        sides[side.change.path] = sides.get(side.change.path, (side, side))[0], side
    git = trusted_program("git", caller.environ, kept.start.repo)
    with ExitStack() as stack:
        survey = stack.enter_context(kept.repository(caller, _with_present_policies(caller, kept))).survey
        tree_at = cache(lambda root: stack.enter_context(Tree(root)))
        hidden = {finding.path for finding in kept.report.findings if rule_info(finding.rule).is_hidden_path}
        with_placeholders = survey.masked | {f.path for f in kept.report.findings if f.rule == "builtin.masked"}
        for first, last in sorted(sides.values(), key=lambda pair: tree_order(pair[0].change)):
            change = Change(last.change.path, first.change.before, last.change.after)
            old, new = (root and (tree_at(root[0]), root[1]) for root in (first.old, last.new))
            try:
                if (change.path in hidden and change.before) or (old and survey.is_hidden(change.path)):
                    raise LookupError("it is hidden")
                _check_still_there(change, old if first.has_landed else None, new if last.has_landed else None)
                if change.after and change.kind == "file" and not (new and entry_at(*new)):
                    raise LookupError("it is missing from the run's folder")
                before, after = _version(old, None), _version(new, change.after)
                if last.origin in with_placeholders:
                    before, after = _masked(change.path, before), _masked(change.path, after)
            except (LookupError, PermissionError) as reason:
                caller.notify(Finding("builtin.diff", "warn", f"not shown: {reason}", change.path))
                continue
            if before and after and stat.S_IFMT(before.mode) != stat.S_IFMT(after.mode):
                yield FileDiff(change.path, before, None)  # to git, a file that becomes a link is deleted and added
                yield FileDiff(change.path, None, after)
            elif before or after:
                yield FileDiff(change.path, before, after, git)


def _sides(kept: KeptRun) -> Iterator[_Side]:
    landed, change_set = {change.path: change for change in kept.landed}, kept.run.load_changes()
    shown = (landed.keys() | {change.path for change in kept.report.changes}) - change_set.moved_along
    for change in (landed.get(saved.path, saved) for saved in change_set.changes if saved.path in shown):
        path = change.path
        old, new = locate(kept.site, change, path in landed)
        if path not in landed and change.before and base_of(kept.run, path):
            old = kept.run.bases, path
        yield _Side(change, old, new, path in landed, change_set.origin_of(path) or path)


def _with_present_policies(caller: Caller, kept: KeptRun) -> Policy:
    """Add the present policies to the run's, since they may hide more by now. Nothing is run under the result."""
    sources, cache = kept.start.sources, kept.location.policy_cache
    for name in (named_path(sources), None):
        with suppress(PolicyError):  # the run's own layers still apply; not logged, since the error may quote the file
            found = read_sources(name, caller.cwd, caller.environ, kept.start.repo, cache)
            sources += found[-1:] if name is None else found
    return Policy(read_layers(sources, cache))


def _check_still_there(change: Change, old: tuple[Tree, str] | None, new: tuple[Tree, str] | None) -> None:
    if old and change.before and change.before.kind != "dir" and not entry_at(*old):
        raise LookupError("its earlier version has expired")
    if new and change.after and change.after.kind != "dir":
        now = entry_at(*new)
        if not now or (new[0].digest(new[1]) if now.kind == "file" else now.content) != change.after.content:
            raise LookupError("it has been changed again since")


def _masked(path: str, version: FileVersion | None) -> FileVersion | None:
    content = masked(path, b"".join(version.chunks())) if version else b""
    return version and FileVersion(version.mode, len(content), lambda: [content])


def _version(place: tuple[Tree, str] | None, recorded: Entry | None) -> FileVersion | None:
    if not place or not (entry := entry_at(*place)) or entry.kind in ("dir", "special"):
        return None
    if entry.kind == "symlink":
        target = os.fsencode(entry.content)
        return FileVersion(0o120000, len(target), lambda: [target])
    os.close(place[0].open(place[1]))  # raises now if the file cannot be read
    mode = 0o100755 if (recorded or entry).mode & 0o100 else 0o100644
    return FileVersion(mode, entry.size, partial(place[0].chunks, place[1]))
