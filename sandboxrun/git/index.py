"""Working out the user's index for a new HEAD, without dropping anything that they have staged."""

from collections import Counter
from collections.abc import Sequence

from sandboxrun.fs.paths import ancestors
from sandboxrun.git.updates import index_entries
from sandboxrun.repo.edits import ABSENT, Edit
from sandboxrun.repo.git import Checkout, Git
from sandboxrun.repo.merge_file import MergedText, Versions, merge_text
from sandboxrun.workspace.snapshot import MAX_BASE_BYTES


def index_edits(git: Git, checkout: Checkout, edits: Sequence[Edit]) -> tuple[list[Edit], list[str]]:
    """Turn the difference between two commits into edits of the index. Also return the paths that stay as staged."""
    found = index_entries(checkout, [edit.path for edit in edits])
    entries = {path: (entry.mode, entry.id) for path, entry in found.items()}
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
    """Tell whether the committed file contains the change that the user staged."""
    if (mode, staged) == (edit.mode, edit.id):
        return True
    if mode != edit.mode or not edit.has_blob or max(git.sizes([staged, edit.id]).values()) > MAX_BASE_BYTES:
        return False
    texts = [text or b"" for text in git.contents([edit.old_id, staged, edit.id])]
    old, mine, new = (text.splitlines() for text in texts)
    # Git would not merge lines that were added right next to the staged ones.
    rest, is_back = iter(new), (Counter(old) - Counter(mine)) & (Counter(new) - Counter(mine))
    if all(line in rest for line in mine) and not is_back and Counter(old) != Counter(mine):
        return True
    return merge_text(git.program, Versions(*texts), "", union=False, encoding=None) == MergedText(texts[2])
