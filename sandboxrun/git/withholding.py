"""Keeping secret blobs from the command, while every commit keeps its id and git keeps working."""

import os
import zlib
from collections.abc import Collection

from sandboxrun.fs.tree import remove
from sandboxrun.git.versions import Version
from sandboxrun.git.view import STAND_IN, HistoryRequest, copy_index
from sandboxrun.repo.blobs import blob_id
from sandboxrun.repo.edits import Edit, empty_tree
from sandboxrun.repo.git import write_files
from sandboxrun.repo.index import IndexEntry, mark_skipped, read_index, within_any, write_entries


def withhold(request: HistoryRequest, hidden: set[Version], staged: list[Edit]) -> tuple[set[str], bool]:
    """Return the blobs to withhold, and whether the cache now holds an index in which no secret file is changed.

    A blob that a visible file in the index has too is no secret, and neither is the empty one.
    """
    if not hidden and not request.masked_here:
        return set(), False
    checkout, index = request.checkout, f"{request.folder}/index"
    is_hidden_now = within_any([*request.hidden_here, *request.masked_here])

    def is_unseen(path: str, id_: str) -> bool:
        return is_hidden_now(path) or ((path, id_) in hidden and not os.path.lexists(f"{checkout.root}/{path}"))

    copy_index(request.index, index)
    resets = [edit.reversed() for edit in staged if is_unseen(edit.path, edit.id)]
    write_entries(checkout, index, resets)
    harmless = {blob_id(len(empty_tree(checkout)), content) for content in (b"", STAND_IN)}
    suspect = {id_ for _, id_ in hidden} - harmless
    unseen, copies = list[IndexEntry](), list[IndexEntry]()
    for entry in read_index(checkout, index):
        if is_unseen(entry.path, entry.id):
            unseen.append(entry)
        elif entry.id in suspect and (entry.path, entry.id) not in hidden:
            copies.append(entry)
    mark_skipped(checkout, index, skipped := [entry.path for entry in unseen if entry.is_merged])
    unseen_paths = {entry.path for entry in unseen}
    return suspect - {entry.id for entry in copies if entry.path not in unseen_paths}, bool(resets or skipped)


def pack_stand_ins(request: HistoryRequest, withheld: Collection[str]) -> None:
    """Pack the stand-in under its own id and under each withheld one, for the commands that only ask if those exist."""
    remove(folder := f"{request.folder}/stand-ins")
    if not withheld:
        return
    ids, store = [blob_id(len(min(withheld)), STAND_IN), *withheld], f"{folder}/loose"  # this store has no alternate
    content = zlib.compress(b"blob %d\0%s" % (len(STAND_IN), STAND_IN))
    write_files(store, {f"{id_[:2]}/{id_[2:]}": content for id_ in ids})
    request.checkout.lines(
        "pack-objects", "--quiet", "--window=0", f"{folder}/pack", given=ids, GIT_OBJECT_DIRECTORY=store
    )
    remove(store)
