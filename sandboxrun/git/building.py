"""Building the view of a history, which is all of it without the secret blobs.

A blob that no commit names could be anything, such as a secret that was added and reset. So the host's packs are
shown only if they hold none, and its loose objects never are: the checked ones are copied into packs of our own.
A history that cannot be searched is cut to one commit.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from sandboxrun.errors import HostError
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import remove
from sandboxrun.git.lfs import objects_of, uses_lfs
from sandboxrun.git.objects import ids_in_pack, loose_objects, pack_indexes
from sandboxrun.git.search import HistorySearch
from sandboxrun.git.stored_set import StoredSet, batches
from sandboxrun.git.view import HistoryRequest, HistoryView, copy_index
from sandboxrun.git.withholding import pack_stand_ins, withhold
from sandboxrun.repo.edits import Edit, staged
from sandboxrun.repo.git import as_lines, write_files

_MAX_PACK_FILES = 100
_IDS_PER_BATCH = 10_000
_IDENTITY = {"NAME": "sandboxrun", "EMAIL": "sandboxrun@localhost", "DATE": "2000-01-01T00:00:00Z"}


def build_view(request: HistoryRequest) -> HistoryView:
    try:
        with closing(sqlite3.connect(f"{request.folder}/seen.db")) as database, database:
            database.executescript("pragma synchronous = off; pragma cache_size = -16000")
            return _Builder(request, database).build()
    except sqlite3.Error as error:
        raise HostError(f"cannot keep notes in {request.folder}: {error}", "check free space, and try again") from None


class _Builder:
    def __init__(self, request: HistoryRequest, database: sqlite3.Connection) -> None:
        self._request, self._database = request, database
        self._checkout, self._folder = request.checkout, request.folder
        self._search = HistorySearch(request, database)
        self._loose = [id_ for store in self._checkout.stores for id_ in loose_objects(store)]
        self._indexes = [index for store in self._checkout.stores for index in pack_indexes(f"{store}/pack")]

    def build(self) -> HistoryView:
        request, search = self._request, self._search
        self._forget_if_purged()
        cause, searched = request.withheld, self._stored("searched_packs")
        try:
            search.add_objects(chain(self._loose, self._ids_in(searched.lacking(self._indexes))))
            searched.add(self._indexes)
        except HostError as error:
            cause = f"the history cannot be searched for hidden paths ({error.message})"
            if request.head:
                search.add_files_of(request.head)
        edits = staged(self._checkout, request.head, request.index)
        search.add_versions([[(edit.path, edit.id) for edit in edits if edit.has_blob]])
        hidden = search.hidden()
        if cause:
            return self._cut(sorted({path for path, _ in hidden}), edits, cause)
        return self._whole(*withhold(request, hidden, edits))

    def _stored(self, name: str) -> StoredSet:
        return StoredSet(self._database, name)

    def _ids_in(self, indexes: Iterable[str]) -> Iterator[str]:
        return chain.from_iterable(ids_in_pack(index, self._checkout.object_format) for index in indexes)

    def _forget_if_purged(self) -> None:
        """Empty the cache if the repository has lost an object that it knows, or is another repository by now."""
        sources, present = self._stored("sources"), self._stored("present")
        if not {*self._loose, *self._indexes}.issuperset(sources):  # usually git has only repacked them
            present.add(chain(self._loose, self._stored("made"), self._ids_in(self._indexes)))
            if not present.has_all(chain(self._search.checked, self._stored("cut"))):
                for (table,) in self._database.execute("select name from sqlite_master").fetchall():
                    self._stored(table).clear()
                for part in ("whole", "cut", "stand-ins"):
                    remove(f"{self._folder}/{part}")
            present.clear()
            sources.clear()
        sources.add([*self._loose, *self._indexes])

    def _whole(self, withheld: set[str], has_index: bool) -> HistoryView:
        checkout, earlier = self._checkout, self._stored("withheld")
        sifted = self._stored("sifted_packs")  # those whose objects have been sorted into shown and not shown
        left_out = self._stored("left_out")  # the latter, each with its pack
        copied = self._stored("copied_packs")  # those whose other objects are in our own packs
        if withheld != set(earlier):  # a pack that was fit to show may hold one of them
            remove(f"{self._folder}/whole")
            for outdated in (earlier, sifted, left_out):
                outdated.clear()
            earlier.add(withheld)
            pack_stand_ins(self._request, withheld)
        for index in list(sifted.lacking(self._indexes)):
            for ids in batches(self._ids_in([index]), _IDS_PER_BATCH):
                left_out.add(f"{index}\0{id_}" for id_ in self._not_shown(ids, withheld))
        sifted.add(self._indexes)
        clean = (index for index in self._indexes if not any(left_out.with_prefix(f"{index}\0")))
        shared = list(filter(_is_readable_inside, clean))[:_MAX_PACK_FILES]
        others = [index for index in self._indexes if index not in shared]
        if self._renew_packs("whole"):
            copied.clear()
        # A new commit may name a blob that was left out before.
        retried = (row.rpartition("\0")[2] for index in others for row in left_out.with_prefix(f"{index}\0"))
        candidates = batches(chain(self._loose, retried, self._ids_in(copied.lacking(others))), _IDS_PER_BATCH)
        shown = (id_ for ids in candidates for id_ in sorted(set(ids) - self._not_shown(ids, withheld)))
        self._pack("whole", checkout.stores[0], shown)
        copied.add(others)
        in_lfs = bool(withheld) and uses_lfs(checkout) and bool(objects_of(checkout, withheld))
        return HistoryView(tuple(shared), withheld=tuple(sorted(withheld)), withholds_lfs=in_lfs, has_index=has_index)

    def _not_shown(self, ids: list[str], withheld: set[str]) -> set[str]:
        return withheld.intersection(ids).union(self._search.checked.lacking(ids))

    def _cut(self, hidden: list[str], edits: list[Edit], cause: str) -> HistoryView:
        checkout, head = self._checkout, self._request.head
        made, index = f"{self._folder}/made", f"{self._folder}/index"
        remove(made)
        write_files(made, {"info/alternates": as_lines(checkout.stores[:1])})
        variables = {"GIT_OBJECT_DIRECTORY": made, "GIT_INDEX_FILE": index}
        variables |= {f"GIT_{who}_{key}": text for who in ("AUTHOR", "COMMITTER") for key, text in _IDENTITY.items()}

        def git(*arguments: str, stdin: bytes = b"") -> list[str]:
            return checkout.git(*arguments, stdin=stdin, variables=variables).decode().split()

        def drop_hidden() -> None:
            options = ("--no-untracked-cache", "--clear-resolve-undo", "--force-write-index", "--force-remove")
            git("update-index", *options, "-z", "--stdin", stdin=as_lines(hidden, "\0"))

        left_out, commit = set(hidden), None
        wanted = [edit.id for edit in edits if edit.has_blob and edit.path not in left_out]
        if head:
            remove(index)
            git("read-tree", "--no-sparse-checkout", head)
            drop_hidden()
            tree = git("write-tree", "--missing-ok")[0]
            commit = git("commit-tree", "--no-gpg-sign", "-m", f"The files of {head[:12]}, less hidden ones", tree)[0]
            wanted += git("rev-list", "--objects", "--no-object-names", "--missing=allow-any", commit)
        copy_index(self._request.index, index)
        drop_hidden()
        known = self._stored("cut_without")
        if not known.has_all(hidden):  # the packs of an earlier cut may hold one of those paths
            remove(f"{self._folder}/cut")
            known.clear()
            known.add(hidden)
        self._renew_packs("cut")
        self._pack("cut", made, wanted)
        self._stored("made").add(own := tuple(loose_objects(made)))
        return HistoryView(is_cut=True, cause=cause, hidden=tuple(hidden), stand_in=commit, own=own)

    def _renew_packs(self, name: str) -> bool:
        """Start a folder of our own packs afresh if it is missing or crowded, and tell whether it was."""
        folder = f"{self._folder}/{name}"
        if os.path.isdir(folder) and len(os.listdir(folder)) <= _MAX_PACK_FILES:
            return False
        remove(folder)
        os.mkdir(folder)
        self._stored(name).clear()
        return True

    def _pack(self, name: str, source: str, ids: Iterable[str]) -> None:
        """Pack the objects that the named folder does not hold yet."""
        folder, held, missing = f"{self._folder}/{name}", self._stored(name), bytearray()
        for batch in batches(held.lacking(ids), _IDS_PER_BATCH):
            missing += as_lines(batch)
            held.add(batch)
        if missing:
            # Git writes a pack in its object folder first, and we must not write to the user's.
            write_files(folder, {"info/alternates": as_lines([source])})
            arguments = ("pack-objects", "--quiet", "--window=0", f"{folder}/pack")
            self._checkout.git(*arguments, stdin=bytes(missing), variables={"GIT_OBJECT_DIRECTORY": folder})


def _is_readable_inside(index: str) -> bool:
    """Tell whether the command can read a pack. In the sandbox, root cannot read another user's private files."""
    if os.geteuid() != 0:
        return True
    files = (index, index.removesuffix(".idx") + ".pack")
    needs = dict.fromkeys(filter(None, ancestors(index)), 0o011) | dict.fromkeys(files, 0o044)
    for path, bits in needs.items():
        status = os.stat(path)
        if status.st_uid != 0 and status.st_mode & bits != bits:
            return False
    return True
