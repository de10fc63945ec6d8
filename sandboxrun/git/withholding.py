"""Keeping secret blobs from the command, while every commit keeps its id and git keeps working."""

import os
import zlib
from collections.abc import Collection
from functools import lru_cache
from itertools import chain

from sandboxrun.fs.paths import ancestors, parent_of
from sandboxrun.fs.tree import remove
from sandboxrun.git.versions import Version
from sandboxrun.git.view import STAND_IN, HistoryRequest, copy_index
from sandboxrun.repo.blobs import blob_id
from sandboxrun.repo.edits import Edit, empty_tree
from sandboxrun.repo.git import as_lines, write_files


def withhold(request: HistoryRequest, hidden: set[Version], staged: list[Edit]) -> tuple[set[str], bool]:
    """Return the blobs to withhold, and whether the cache now holds an index in which no secret file is changed.

    A blob that a visible file in the index has too is no secret, and neither is the empty one.
    """
    if not hidden and not request.masked_here:
        return set(), False
    checkout, index = request.checkout, f"{request.folder}/index"
    tops = {*request.hidden_here, *request.masked_here}

    def update_index(*options: str, given: Collection[str]) -> None:
        if given:
            checkout.git(
                "update-index", "-z", *options, stdin=as_lines(given, "\0"), variables={"GIT_INDEX_FILE": index}
            )

    @lru_cache(maxsize=1)  # the index lists the files of a folder together
    def is_in_top(folder: str) -> bool:
        return not tops.isdisjoint((folder, *ancestors(folder)))

    def is_unseen(path: str, id_: str) -> bool:
        is_absent = (path, id_) in hidden and not os.path.lexists(f"{checkout.root}/{path}")
        return is_absent or path in tops or is_in_top(parent_of(path))

    copy_index(request.index, index)
    resets = [f"{edit.old_mode} {edit.old_id}\t{edit.path}" for edit in staged if is_unseen(edit.path, edit.id)]
    update_index("--index-info", given=resets)
    harmless = {blob_id(len(empty_tree(checkout)), content) for content in (b"", STAND_IN)}
    withheld, skipped = {id_ for _, id_ in hidden} - harmless, []
    unseen, shown = set[str](), set[Version]()
    for row in chain.from_iterable(checkout.records("ls-files", "--stage", "-z", GIT_INDEX_FILE=index)):
        details, _, path = row.partition("\t")
        _, id_, stage = details.split()
        if is_unseen(path, id_):
            unseen.add(path)
            skipped += [path] if stage == "0" else []
        elif id_ in withheld and (path, id_) not in hidden:
            shown.add((path, id_))
    update_index("--skip-worktree", "--stdin", given=skipped)
    return withheld - {id_ for path, id_ in shown if path not in unseen}, bool(resets or skipped)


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
