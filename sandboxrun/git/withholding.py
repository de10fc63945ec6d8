"""Keeping secret blobs from the command, while every commit keeps its id and git keeps working."""

import os
import zlib
from collections.abc import Collection, Iterable

from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import remove
from sandboxrun.git.view import STAND_IN, HistoryRequest, copy_index
from sandboxrun.repo.blobs import blob_id
from sandboxrun.repo.edits import Edit
from sandboxrun.repo.git import as_lines, fields, write_files


def withhold(
    request: HistoryRequest, hidden: set[tuple[str, str]], staged: list[Edit], width: int
) -> tuple[set[str], bool]:
    """Return the blobs to withhold, and whether the cache now holds an index in which no secret file is changed.

    A blob that a visible file in the index has too is no secret, and neither is the empty one.
    """
    checkout, index = request.checkout, f"{request.folder}/index"
    tops = {*request.hidden_here, *request.masked_here}

    def git(*arguments: str, given: Iterable[str] = ()) -> list[str]:
        return fields(checkout.git(*arguments, stdin=as_lines(given, "\0"), variables={"GIT_INDEX_FILE": index}))

    def is_unseen(path: str, id_: str) -> bool:
        is_absent = (path, id_) in hidden and not os.path.lexists(f"{checkout.root}/{path}")
        return is_absent or not tops.isdisjoint((path, *ancestors(path)))

    copy_index(request.index, index)
    resets = [f"{edit.old_mode} {edit.old_id}\t{edit.path}" for edit in staged if is_unseen(edit.path, edit.id)]
    if resets:
        git("update-index", "-z", "--index-info", given=resets)
    rows = (row.partition("\t") for row in git("ls-files", "--stage", "-z"))
    entries = [(path, details.split()[1], details.split()[2]) for details, _, path in rows]
    unseen = {path for path, id_, _ in entries if is_unseen(path, id_)}
    if skipped := unseen.intersection(path for path, _, stage in entries if stage == "0"):
        git("update-index", "--skip-worktree", "-z", "--stdin", given=skipped)
    visible = {id_ for path, id_, _ in entries if path not in unseen and (path, id_) not in hidden}
    harmless = {blob_id(2 * width, b""), blob_id(2 * width, STAND_IN)}
    return {id_ for _, id_ in hidden} - visible - harmless, bool(resets or skipped)


def pack_stand_ins(request: HistoryRequest, withheld: Collection[str], width: int) -> None:
    """Pack the stand-in under its own id and under each withheld one, for the commands that only ask if those exist."""
    remove(folder := f"{request.folder}/stand-ins")
    if not withheld:
        return
    ids, store = [blob_id(2 * width, STAND_IN), *withheld], f"{folder}/loose"  # this store has no alternate
    content = zlib.compress(b"blob %d\0%s" % (len(STAND_IN), STAND_IN))
    write_files(store, {f"{id_[:2]}/{id_[2:]}": content for id_ in ids})
    request.checkout.lines(
        "pack-objects", "--quiet", "--window=0", f"{folder}/pack", given=ids, GIT_OBJECT_DIRECTORY=store
    )
    remove(store)
