"""Searching the history for secrets. The view is the whole history without the secret blobs.

A blob that no commit names could be anything, such as a secret that was added and reset. So the host's packs are
shown only if they hold none, and its loose objects never are: the checked ones are copied into packs of our own.
A history that cannot be searched is cut to one commit.
"""

import os
import sqlite3
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Literal

from sandboxrun.errors import HostError
from sandboxrun.fs.paths import ancestors, join
from sandboxrun.fs.tree import remove
from sandboxrun.git.lfs import LFS_HEADER, objects_of, uses_lfs
from sandboxrun.git.objects import ids_in_pack, loose_objects, pack_indexes
from sandboxrun.git.view import HistoryRequest, HistoryView, copy_index
from sandboxrun.git.withholding import pack_stand_ins, withhold
from sandboxrun.judge import builtin
from sandboxrun.repo.edits import RAW, Edit, between, parse_edits, staged
from sandboxrun.repo.git import as_lines, write_files
from sandboxrun.secrets.files import is_hidden_file, kind_of

_MAX_PACK_FILES = 100
_IDENTITY = {"NAME": "sandboxrun", "EMAIL": "sandboxrun@localhost", "DATE": "2000-01-01T00:00:00Z"}
_COMMITS_PER_BATCH = 5000


def build_view(request: HistoryRequest) -> HistoryView:
    try:
        with closing(sqlite3.connect(f"{request.folder}/seen.db")) as database, database:
            database.execute("pragma synchronous = off")
            return _build_view(request, database)
    except sqlite3.Error as error:
        raise HostError(f"cannot keep notes in {request.folder}: {error}", "check free space, and try again") from None


class _StoredSet:
    """A set of names on disk."""

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database, self._table = database, table
        database.execute(f"create table if not exists {table} (name blob primary key) without rowid")

    def __contains__(self, name: str) -> bool:
        query = f"select 1 from {self._table} where name = ?"
        return bool(self._database.execute(query, [os.fsencode(name)]).fetchone())

    def add(self, names: Iterable[str]) -> None:
        rows = ([os.fsencode(name)] for name in sorted(names))
        self._database.executemany(f"insert or ignore into {self._table} values (?)", rows)

    def with_prefix(self, prefix: str = "") -> list[str]:
        start = os.fsencode(prefix)
        query = f"select name from {self._table} where name >= ? and name < ?"
        return [os.fsdecode(name) for (name,) in self._database.execute(query, (start, start + b"\xff" * 4))]

    def __iter__(self) -> Iterator[str]:
        return iter(self.with_prefix())

    def clear(self) -> None:
        self._database.execute(f"delete from {self._table}")


class _HistorySearch:
    def __init__(self, request: HistoryRequest, database: sqlite3.Connection) -> None:
        self._request = request
        self.checked = _StoredSet(database, "vetted")  # every object so far, except blobs with no known path
        self._versions = _StoredSet(database, "versions")  # each path with each of its blobs
        self._secret = _StoredSet(database, "secret")  # those that their name, the policy or their content hides
        self._treeless = _StoredSet(database, "treeless")  # commits whose files a partial clone may fetch later

    def add_objects(self, ids: Iterable[str]) -> None:
        checkout = self._request.checkout
        new = [id_ for id_ in ids if id_ not in self.checked]
        kinds = checkout.lines("cat-file", "--batch-check=%(objecttype)", "--buffer", given=new) if new else []
        commits = [id_ for id_, kind in zip(new, kinds, strict=True) if kind == "commit"]
        if any(key.endswith((".promisor", ".partialclone")) for key, _ in checkout.config):
            commits = self._without_gaps([*commits, *self._treeless], set(new))
        for start in range(0, len(commits), _COMMITS_PER_BATCH):
            batch = as_lines(commits[start : start + _COMMITS_PER_BATCH])
            output = checkout.git("diff-tree", "--stdin", "--root", "-c", "--no-commit-id", *RAW, stdin=batch)
            self.add_edits(parse_edits(output))
        self.checked.add(id_ for id_, kind in zip(new, kinds, strict=True) if kind in ("commit", "tree", "tag"))

    def _without_gaps(self, commits: list[str], new: Container[str]) -> list[str]:
        """Return the commits that have their tree, as do their parents. Search those that have only their own whole."""
        checkout = self._request.checkout

        def describe(ids: Collection[str]) -> list[list[str]]:
            lines = checkout.lines("rev-list", "--no-walk", "--format=%T %H %P", "--stdin", given=ids) if ids else []
            return [line.split() for line in lines[1::2]]

        families = [row[1:] for row in describe(commits)]
        related = describe({id_ for family in families for id_ in family})
        present = {id_ for tree, id_, *_ in related if tree in new or tree in self.checked}
        self._treeless.clear()
        self._treeless.add(id_ for id_ in commits if id_ not in present)
        for family in families:
            if family[0] in present and not present.issuperset(family):
                self.add_edits(between(checkout, None, family[0]))
        return [family[0] for family in families if present.issuperset(family)]

    def add_edits(self, edits: list[Edit]) -> None:
        self._secret.add(f"{edit.path}\0{edit.id}" for edit in self._secret_among(edits))
        self._versions.add({f"{edit.path}\0{edit.id}" for edit in edits if edit.has_blob})
        self.checked.add({edit.id for edit in edits if edit.has_blob})

    def hidden(self) -> set[tuple[str, str]]:
        """Return the path and the blob of each version that the command must not read."""
        found = set(self._secret)
        for path in self._request.hidden_here:
            found.update(self._versions.with_prefix(path + "/"), self._versions.with_prefix(path + "\0"))
        return {(path, id_) for path, _, id_ in (version.partition("\0") for version in found)}

    def _secret_among(self, edits: list[Edit]) -> Iterator[Edit]:
        kinds = {path: self._kind_of(path) for path in {edit.path for edit in edits}}
        yield from (edit for edit in edits if edit.has_blob and kinds[edit.path] == "hidden")
        suspects = [edit for edit in edits if edit.has_blob and kinds[edit.path] == "listed"]
        present = self._request.checkout.sizes({edit.id for edit in suspects})  # a partial clone may fetch the others
        contents = dict(zip(present, self._request.checkout.contents(list(present)), strict=True))
        for edit in suspects:
            data = contents.get(edit.id)
            if (
                data is None
                or data.startswith(LFS_HEADER)
                or any(is_hidden_file(p, partial(bytes, data), "committed") for p in self._repo_paths(edit.path))
            ):
                yield edit

    def _repo_paths(self, path: str) -> Iterator[str]:
        return (join(place, path) for place in self._request.places)

    def _kind_of(self, path: str) -> Literal["hidden", "listed"] | None:
        rules, wholes = self._request.rules, list(self._repo_paths(path))
        if any(builtin.is_too_deep(whole) or rules.hide.match(whole) for whole in wholes):
            return "hidden"
        return "listed" if any(kind_of(whole) and not rules.is_revealed(whole) for whole in wholes) else None


def _build_view(request: HistoryRequest, database: sqlite3.Connection) -> HistoryView:
    checkout = request.checkout
    search = _HistorySearch(request, database)
    clean = _StoredSet(database, "clean_packs")
    width = 32 if checkout.object_format == "sha256" else 20
    loose = [id_ for store in checkout.stores for id_ in loose_objects(store)]
    indexes = [index for store in checkout.stores for index in pack_indexes(f"{store}/pack")]
    _forget_if_purged(request, database, loose, indexes, width)
    packs = {index: ids_in_pack(index, width) for index in indexes if index not in clean}
    cause = request.withheld
    try:
        search.add_objects({*loose, *(id_ for ids in packs.values() for id_ in ids)})
    except HostError as error:
        cause = f"the history cannot be searched for hidden paths ({error.message})"
        search.add_edits(between(checkout, None, request.head) if request.head else [])
    edits = staged(checkout, request.head, request.index)
    search.add_edits(edits)
    hidden = search.hidden()
    if cause:
        return _cut(request, database, sorted({path for path, _ in hidden}), edits, cause)
    withheld, has_index = withhold(request, hidden, edits, width) if hidden or request.masked_here else (set(), False)
    earlier = _StoredSet(database, "withheld")
    if withheld != set(earlier):  # a pack that was fit to show may hold one of them
        remove(f"{request.folder}/whole")
        earlier.clear()
        earlier.add(withheld)
        clean.clear()
        packs = {index: packs.get(index) or ids_in_pack(index, width) for index in indexes}
        pack_stand_ins(request, withheld, width)

    def is_shown(id_: str) -> bool:
        return id_ not in withheld and id_ in search.checked

    clean.add(index for index, ids in packs.items() if all(map(is_shown, ids)))
    shared = [index for index in indexes if index in clean and _is_readable_inside(index)][:_MAX_PACK_FILES]
    others = set(indexes).difference(shared)
    wanted = {*loose, *(id_ for index in others for id_ in packs.get(index) or ids_in_pack(index, width))}
    _pack_missing(request, database, "whole", checkout.stores[0], filter(is_shown, wanted))
    in_lfs = bool(withheld) and uses_lfs(checkout) and bool(objects_of(checkout, withheld))
    return HistoryView(tuple(shared), withheld=tuple(sorted(withheld)), withholds_lfs=in_lfs, has_index=has_index)


def _forget_if_purged(
    request: HistoryRequest, database: sqlite3.Connection, loose: list[str], indexes: list[str], width: int
) -> None:
    """Empty the cache if the repository has lost an object that the cache knows, or is another repository by now."""
    sources, checked, cut, made = (_StoredSet(database, name) for name in ("sources", "vetted", "cut", "made"))
    if not {*loose, *indexes}.issuperset(sources):  # usually git has only repacked them
        present = {*loose, *made, *(id_ for index in indexes for id_ in ids_in_pack(index, width))}
        if not present.issuperset([*checked, *cut]):
            for (table,) in database.execute("select name from sqlite_master where type = 'table'").fetchall():
                _StoredSet(database, table).clear()
            for part in ("whole", "cut", "stand-ins"):
                remove(f"{request.folder}/{part}")
        sources.clear()
    sources.add([*loose, *indexes])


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


def _cut(
    request: HistoryRequest, database: sqlite3.Connection, hidden: list[str], edits: list[Edit], cause: str
) -> HistoryView:
    checkout, folder, head = request.checkout, request.folder, request.head
    made, index = f"{folder}/made", f"{folder}/index"
    remove(made)
    write_files(made, {"info/alternates": as_lines(checkout.stores[:1])})
    variables = {"GIT_OBJECT_DIRECTORY": made, "GIT_INDEX_FILE": index}
    variables |= {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in _IDENTITY.items()}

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
    copy_index(request.index, index)
    drop_hidden()
    known = _StoredSet(database, "cut_without")
    if any(path not in known for path in hidden):  # the packs of an earlier cut may hold that path
        remove(f"{folder}/cut")
        known.clear()
        known.add(hidden)
    _pack_missing(request, database, "cut", made, wanted)
    _StoredSet(database, "made").add(loose_objects(made))
    return HistoryView(is_cut=True, cause=cause, hidden=tuple(hidden), stand_in=commit, own=tuple(loose_objects(made)))


def _pack_missing(
    request: HistoryRequest, database: sqlite3.Connection, name: str, source: str, ids: Iterable[str]
) -> None:
    """Pack the objects that the named cache folder does not hold yet."""
    folder, held = f"{request.folder}/{name}", _StoredSet(database, name)
    if not os.path.isdir(folder) or len(os.listdir(folder)) > _MAX_PACK_FILES:
        remove(folder)
        os.mkdir(folder)
        held.clear()
    if missing := {id_ for id_ in ids if id_ not in held}:
        # Git writes a pack in its object folder first, and we must not write to the user's.
        write_files(folder, {"info/alternates": as_lines([source])})
        arguments = ("pack-objects", "--quiet", "--window=0", f"{folder}/pack")
        request.checkout.lines(*arguments, given=missing, GIT_OBJECT_DIRECTORY=folder)
        held.add(missing)
