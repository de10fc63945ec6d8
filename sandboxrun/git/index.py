"""Working out the user's index for a new HEAD, without dropping anything that they have staged."""

from collections import Counter
from collections.abc import Sequence

from sandboxrun.fs.paths import ancestors
from sandboxrun.git.updates import index_entries
from sandboxrun.repo.git import ABSENT, Checkout, Edit, Git
from sandboxrun.workspace.snapshot import MAX_BASE_BYTES


def index_edits(git: Git, checkout: Checkout, edits: Sequence[Edit]) -> tuple[list[Edit], list[str]]:
    """Turn the difference between two commits into edits of the index. Also return the paths that stay as staged."""
    entries = {path: entry[:2] for path, entry in index_entries(checkout, [edit.path for edit in edits]).items()}
    planned, staying = [], []
    for edit in edits:
        mode, id_ = entries.get(edit.path, (ABSENT, "0" * len(edit.id)))
        if (mode, id_) == (edit.old_mode, edit.old_id) or _is_taken_in(git, edit, mode, id_):
            planned.append(Edit(edit.path, mode, id_, edit.mode, edit.id))
        else:
            staying.append(edit.path)
    # A new entry would silently replace a staged file at its folder's path, or the staged files below its own.
    remaining = entries.keys() - {edit.path for edit in planned}
    folders = {folder for path in remaining for folder in ancestors(path)}
    added = (edit.path for edit in planned if edit.mode != ABSENT)
    clashing = {path for path in added if path in folders or not remaining.isdisjoint(ancestors(path))}
    due = [e for e in planned if e.path not in clashing and (e.old_mode, e.old_id) != (e.mode, e.id)]
    return due, [*staying, *sorted(clashing)]


def _is_taken_in(git: Git, edit: Edit, mode: str, staged: str) -> bool:
    """Tell whether the committed file has every line that the user staged, and none that they removed."""
    if (mode, staged) == (edit.mode, edit.id):
        return True
    if mode != edit.mode or not edit.has_blob or max(git.sizes([staged, edit.id]).values()) > MAX_BASE_BYTES:
        return False
    old, mine, new = (Counter((text or b"").splitlines()) for text in git.contents([edit.old_id, staged, edit.id]))
    return all(new[line] >= mine[line] for line in mine - old) and all(new[line] < old[line] for line in old - mine)
