"""Packing a run, for another machine to judge."""

import os
from contextlib import ExitStack
from functools import cache
from typing import BinaryIO

from msgspec.structs import replace

from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.pipeline.afterwards.kept import Kept, open_kept
from sandboxrun.pipeline.request import Caller
from sandboxrun.promotion.landed import locate
from sandboxrun.store import bundle
from sandboxrun.store.bundle import Item, Manifest, Side

_STAY_HERE = ("builtin.secret", "builtin.hidden", "hide", "builtin.special")


class NotExportable(SandboxrunError):
    exit_code = 120


def export(caller: Caller, reference: str, output: str) -> Manifest:
    """What the run would land, or has landed. Its discarded files and its commits stay here."""
    with open_kept(caller, reference) as kept, ExitStack() as stack:
        _check_exportable(kept)
        tree_at = cache(lambda root: stack.enter_context(Tree(root)))
        landed, listed = {change.path for change in kept.landed}, {change.path for change in kept.report.changes}
        changes = {c.path: c for c in kept.run.load_changes().changes if c.path in listed}
        if len(changes) < len(listed):  # the report has the name redacted
            raise NotExportable(f"run {kept.run.id} cannot be exported: a path's name holds a secret", "apply it here")

        def item(change: Change) -> Item:
            before, (old, new) = change.before, locate(kept.site, change, change.path in landed)
            if before and old and before.kind == "file" and change.path in landed and not before.content:
                before = replace(before, content=tree_at(old[0]).digest(old[1]))
            if (
                change.after
                and new
                and change.kind == "file"
                and tree_at(new[0]).digest(new[1]) != change.after.content
            ):
                raise UsageError(f"{change.path} has changed since the run", "run the command again, with --review")
            # With no record of what the command saw, the base can match nothing.
            return Item(change.path, Side("file", 0, "") if change.stale else _side(before), _side(change.after))

        def open_content(item: Item) -> int:
            root, path = locate(kept.site, changes[item.path], item.path in landed)[1] or ("", "")
            return tree_at(root).open(path)

        manifest = Manifest(bundle.VERSION, kept.run.id, kept.report.command.argv, tuple(map(item, changes.values())))
        with _created(caller, output) as file:
            bundle.write(file, manifest, open_content)
        return manifest


def _created(caller: Caller, output: str) -> BinaryIO:
    try:
        return open(os.path.join(caller.cwd, output), "wb")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}", "give -o another path") from None


def _check_exportable(kept: Kept) -> None:
    """The other machine knows neither this one's secrets nor what the scan left out."""
    changed = {change.path for change in kept.report.changes}
    for finding in kept.report.findings:
        if finding.rule == "builtin.limit" or (finding.rule in _STAY_HERE and finding.path in changed):
            problem = f"run {kept.run.id} cannot be exported: {finding.path}: {finding.message}"
            raise NotExportable(problem, f"take the rest here with `sandboxrun apply {kept.run.id} --only-allowed`")


def _side(entry: Entry | None) -> Side | None:
    if entry is None or entry.kind == "special":
        return None
    return Side(entry.kind, entry.mode, entry.content)
