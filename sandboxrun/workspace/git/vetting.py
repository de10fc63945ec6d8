"""Working out a view: the whole history if it names no hidden path, else one commit.

A blob that no commit names could be anything, such as a secret that was added and reset. So the host's packs are
shown only if they hold none, and its loose objects never: those that passed are copied into packs of our own.
"""

import os
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing

from sandboxrun.errors import HostError
from sandboxrun.fs.tree import remove
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.git.edits import Edit, between, staged
from sandboxrun.workspace.git.host import as_lines, read_file, write_files
from sandboxrun.workspace.git.search import Memory, Search
from sandboxrun.workspace.git.view import Question, View, copy_index

_MAX_PACK_FILES = 100
_IDENTITY = {"NAME": "sandboxrun", "EMAIL": "sandboxrun@localhost", "DATE": "2000-01-01T00:00:00Z"}


def vet(question: Question) -> View:
    try:
        with closing(sqlite3.connect(f"{question.folder}/seen.db")) as database, database:
            database.execute("pragma synchronous = off")
            return _vet(question, database)
    except sqlite3.Error as error:
        raise HostError(f"cannot keep notes in {question.folder}: {error}", "check free space, and try again") from None


def _vet(question: Question, database: sqlite3.Connection) -> View:
    checkout, search, clean = question.checkout, Search(question, database), Memory(database, "clean_packs")
    width = 32 if checkout.object_format == "sha256" else 20
    loose = [id_ for store in checkout.stores for id_ in loose_objects(store)]
    indexes = [index for store in checkout.stores for index in _pack_indexes(f"{store}/pack")]
    packs = {index: _packed(index, width) for index in indexes if index not in clean}
    cause = question.withheld
    try:
        search.take_in({*loose, *(id_ for ids in packs.values() for id_ in ids)})
    except HostError as error:
        cause = f"the history cannot be searched for hidden paths ({error.message})"
        search.take_in_edits(between(checkout, None, question.head) if question.head else [])
    edits = staged(checkout, question.head, question.index)
    if (hidden := search.hidden() | search.hidden_among(edits)) or cause:
        return _cut(question, database, sorted(hidden), edits, cause)
    search.take_in_edits(edits)
    clean.add(index for index, ids in packs.items() if all(id_ in search.vetted for id_ in ids))
    shared = [index for index in indexes if index in clean and _is_in_reach(index)][:_MAX_PACK_FILES]
    others = set(indexes).difference(shared)
    wanted = {*loose, *(id_ for index in others for id_ in packs.get(index) or _packed(index, width))}
    _stock(question, database, "whole", checkout.stores[0], (id_ for id_ in wanted if id_ in search.vetted))
    return View(shared=tuple(shared))


def _is_in_reach(index: str) -> bool:
    """Inside, root has no privilege to read what another user keeps private."""
    files = (index, index.removesuffix(".idx") + ".pack")
    needs = dict.fromkeys(filter(None, ancestors(index)), 0o011) | dict.fromkeys(files, 0o044)
    return os.geteuid() != 0 or all(
        (status := os.stat(path)).st_uid == 0 or status.st_mode & bits == bits for path, bits in needs.items()
    )


def _cut(question: Question, database: sqlite3.Connection, hidden: list[str], edits: list[Edit], cause: str) -> View:
    checkout, folder, head = question.checkout, question.folder, question.head
    made, index = f"{folder}/made", f"{folder}/index"
    remove(made)
    write_files(made, {"info/alternates": as_lines(checkout.stores[:1])})
    variables = {"GIT_OBJECT_DIRECTORY": made, "GIT_INDEX_FILE": index}
    variables |= {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in _IDENTITY.items()}

    def git(*arguments: str, stdin: bytes = b"") -> list[str]:
        return checkout.git(*arguments, stdin=stdin, codes=(0,), **variables).decode().split()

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
    copy_index(question.index, index)
    drop_hidden()
    known = Memory(database, "cut_without")
    if any(path not in known for path in hidden):  # an earlier cut may hold it
        remove(f"{folder}/cut")
        known.clear()
        known.add(hidden)
    _stock(question, database, "cut", made, wanted)
    return View(is_cut=True, cause=cause, hidden=tuple(hidden), stand_in=commit, own=tuple(loose_objects(made)))


def _stock(question: Question, database: sqlite3.Connection, name: str, source: str, ids: Iterable[str]) -> None:
    """Pack those of the objects that the folder lacks."""
    folder, held = f"{question.folder}/{name}", Memory(database, name)
    if not os.path.isdir(folder) or len(os.listdir(folder)) > _MAX_PACK_FILES:
        remove(folder)
        os.mkdir(folder)
        held.clear()
    if missing := {id_ for id_ in ids if id_ not in held}:
        # Git writes a pack in its object folder first, and the user's is not ours to write to.
        write_files(folder, {"info/alternates": as_lines([source])})
        arguments = ("pack-objects", "--quiet", "--window=0", f"{folder}/pack")
        question.checkout.lines(*arguments, given=missing, GIT_OBJECT_DIRECTORY=folder)
        held.add(missing)


def loose_objects(store: str) -> list[str]:
    folders = (name for name in os.listdir(store) if len(name) == 2)
    ids = (folder + name for folder in folders for name in os.listdir(f"{store}/{folder}"))
    return [id_ for id_ in ids if re.fullmatch("[0-9a-f]{40,64}", id_)]


def _pack_indexes(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in names if name.endswith(".idx")]


def _packed(index: str, width: int) -> list[str]:
    """A pack index has 256 running counts, then the ids; its first version put an offset before each."""
    data = read_file(index)
    header, gap = (8, 0) if data.startswith(b"\xfftOc") else (0, 4)
    count, start = int.from_bytes(data[header + 1020 : header + 1024], "big"), header + 1024 + gap
    return [data[at : at + width].hex() for at in range(start, start + count * (width + gap), width + gap)]
