"""Exporting a run as a bundle, for another machine to judge."""

import os
from contextlib import ExitStack
from functools import cache

from msgspec.structs import replace

from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, Entry
from sandboxrun.judge.findings import rule_info
from sandboxrun.merging.bases import base_of
from sandboxrun.promotion.landed import locate
from sandboxrun.store import bundle
from sandboxrun.store.bundle import BundleCommits, BundleEntry, BundleItem, Manifest
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.runs import Run
lazy from sandboxrun.store.transfer_git import export_commits

_UNKNOWN_BASE = BundleEntry("file", 0, "")  # it matches no file, since we do not know what the command saw


class NotExportable(SandboxrunError):
    exit_code = 120


def export_run(caller: Caller, kept: KeptRun, output: str) -> Manifest:
    """Write a bundle of what the run would land, or has landed. Ignored files are left out."""
    with ExitStack() as stack:
        _check_exportable(kept)
        tree_at = cache(lambda root: stack.enter_context(Tree(root)))
        landed = {change.path for change in kept.landed}
        saved = kept.run.load_changes()
        listed = {change.path for change in kept.report.changes} - saved.moved_along
        changes = {change.path: change for change in saved.changes if change.path in listed}
        if len(changes) < len(listed):  # the report has the name redacted
            raise NotExportable(f"run {kept.run.id} cannot be exported: a path's name holds a secret", "apply it here")

        def places(change: Change) -> tuple[tuple[str, str] | None, tuple[str, str] | None]:
            """Return where the old and the new content are. A merged file's new content is the run's own version."""
            if os.path.lexists(f"{kept.run.unmerged}/{change.path}"):
                return (kept.run.bases, change.path), (kept.run.unmerged, change.path)
            return locate(kept.site, change, change.path in landed)

        def item(change: Change) -> BundleItem:
            before, after = change.before, change.after
            old, new = places(change)
            is_undo_data = change.path in landed and not change.stale
            if before and old and is_undo_data and before.kind == "file" and not before.content:
                before = replace(before, content=tree_at(old[0]).digest(old[1]))
            if after and new and change.kind == "file" and tree_at(new[0]).digest(new[1]) != after.content:
                raise UsageError(f"{change.path} has changed since the run", "run the command again, with --review")
            return BundleItem(
                change.path, _base_side(kept.run, saved, change) if change.stale else _side(before), _side(after)
            )

        def open_content(item: BundleItem) -> int:
            root, path = places(changes[item.path])[1] or ("", "")
            return tree_at(root).open(path)

        items = tuple(map(item, changes.values()))
        commits, members = _commits_of(caller, kept, stack)
        manifest = Manifest(bundle.VERSION, kept.run.id, kept.report.command.argv, items, commits)
        try:
            file = stack.enter_context(open(os.path.join(caller.cwd, output), "wb"))
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}", "give -o another path") from None
        bundle.write(file, manifest, open_content, members)
        return manifest


def _commits_of(caller: Caller, kept: KeptRun, stack: ExitStack) -> tuple[tuple[BundleCommits, ...], dict[str, str]]:
    if not os.path.isdir(kept.run.commits):
        return (), {}
    repository = stack.enter_context(kept.repository(caller, kept.policy))
    if not os.path.exists(kept.run.commit_secrets):
        return export_commits(repository, kept.run, kept.run.scratch)
    if repository.policy.git.value == "follow":
        hint = f"take its files here with `sandboxrun apply {kept.run.id} --only-allowed`"
        raise NotExportable(f"run {kept.run.id} cannot be exported: a commit holds a secret", hint)
    return (), {}


def _base_side(run: Run, saved: ChangeSet, change: Change) -> BundleEntry:
    if change.path in saved.changed_first or not (base := base_of(run, change.path)):
        return _UNKNOWN_BASE
    with Tree(run.bases) as bases:
        return BundleEntry("file", base.mode, bases.digest(change.path))


def _check_exportable(kept: KeptRun) -> None:
    """Refuse what the other machine could not judge as we do. It lacks our secrets, and what the scan left out."""
    if kept.earlier_parts():  # a bundle of the last one alone would pass for the whole
        hint = f"take a patch with `sandboxrun diff {kept.run.id}`, or run it with `--land exit`"
        raise UsageError(f"run {kept.run.id} landed in several steps, which no bundle can hold", hint)
    changed = {change.path for change in kept.report.changes}
    for finding in kept.report.findings:
        if finding.rule == "builtin.limit" or (rule_info(finding.rule).blocks_export and finding.path in changed):
            problem = f"run {kept.run.id} cannot be exported: {finding.path}: {finding.message}"
            raise NotExportable(problem, f"take the rest here with `sandboxrun apply {kept.run.id} --only-allowed`")


def _side(entry: Entry | None) -> BundleEntry | None:
    if entry is None or entry.kind == "special":
        return None
    return BundleEntry(entry.kind, entry.mode, entry.content)
