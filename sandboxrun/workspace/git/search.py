"""The search of every commit, reachable or not, for hidden paths. It remembers what it has seen."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator

from sandboxrun.errors import HostError
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import ancestors
from sandboxrun.policy.rules import SECRET
from sandboxrun.workspace.git.edits import RAW, Edit, parse_edits
from sandboxrun.workspace.git.host import as_lines
from sandboxrun.workspace.git.view import Question
from sandboxrun.workspace.listing import join

_COMMITS_AT_ONCE = 5000


class Memory:
    """A set of names on disk."""

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database, self._table = database, table
        database.execute(f"create table if not exists {table} (name blob primary key) without rowid")

    def __contains__(self, name: str) -> bool:
        return bool(self._database.execute(f"select 1 from {self._table} where name = ?", _row(name)).fetchone())

    def add(self, names: Iterable[str]) -> None:
        self._database.executemany(f"insert or ignore into {self._table} values (?)", map(_row, sorted(names)))

    def starting(self, prefix: str = "") -> list[str]:
        start = os.fsencode(prefix)
        query = f"select name from {self._table} where name >= ? and name < ?"
        return [os.fsdecode(name) for (name,) in self._database.execute(query, (start, start + b"\xff" * 4))]

    def clear(self) -> None:
        self._database.execute(f"delete from {self._table}")


def _row(name: str) -> tuple[bytes]:
    return (os.fsencode(name),)


class Search:
    def __init__(self, question: Question, database: sqlite3.Connection) -> None:
        self._question = question
        self.vetted = Memory(database, "vetted")  # every object seen, but the blobs whose path nobody knows
        self._paths = Memory(database, "paths")
        self._hidden = Memory(database, "hidden")

    def take_in(self, ids: Iterable[str]) -> None:
        checkout = self._question.checkout
        new = [id_ for id_ in ids if id_ not in self.vetted]
        kinds = checkout.lines("cat-file", "--batch-check=%(objecttype)", "--buffer", given=new) if new else []
        commits = [id_ for id_, kind in zip(new, kinds, strict=True) if kind == "commit"]
        for start in range(0, len(commits), _COMMITS_AT_ONCE):
            batch = as_lines(commits[start : start + _COMMITS_AT_ONCE])
            output = checkout.git("diff-tree", "--stdin", "--root", "-c", "--no-commit-id", *RAW, stdin=batch)
            self.take_in_edits(parse_edits(output))
        self.vetted.add(id_ for id_, kind in zip(new, kinds, strict=True) if kind in ("commit", "tree", "tag"))

    def take_in_edits(self, edits: list[Edit]) -> None:
        self._hidden.add(self.hidden_among(edits))
        self._paths.add({edit.path for edit in edits})
        self.vetted.add({edit.id for edit in edits if edit.has_blob})

    def hidden(self) -> set[str]:
        found = set(self._hidden.starting())
        for path in self._question.hidden_here:
            found.update([path] * (path in self._paths), self._paths.starting(path + "/"))
        return found

    def hidden_among(self, edits: list[Edit]) -> set[str]:
        found = {path for path in {edit.path for edit in edits} if self._is_hidden(path)}
        suspects = [edit for edit in edits if edit.has_blob and self._is_suspect(edit.path)]
        try:
            contents = self._question.checkout.contents([edit.id for edit in suspects])
        except HostError:  # a partial clone, which could fetch them at any time
            contents = [None] * len(suspects)
        pairs = zip(suspects, contents, strict=True)
        return found | {edit.path for edit, text in pairs if text is None or re.search(builtin.SECRET_CONTENT, text)}

    def _spellings(self, path: str) -> Iterator[str]:
        return (join(place, path) for place in self._question.places)

    def _is_hidden(self, path: str) -> bool:
        rules, survey = self._question.rules, self._question.survey
        for whole in self._spellings(path):
            if builtin.is_too_deep(whole) or survey.is_hidden(whole) or rules.hides(whole, False):
                return True
            for folder in ancestors(whole):
                if rules.hides(folder, True) is SECRET and folder not in survey.virtualenvs:
                    return True
        return False

    def _is_suspect(self, path: str) -> bool:
        if not builtin.is_suspect_name(path):
            return False
        exempt = builtin.FIXTURE_FOLDERS | {"node_modules", "site-packages"}
        rules = self._question.rules
        return any(exempt.isdisjoint(p.split("/")[:-1]) and not rules.is_revealed(p) for p in self._spellings(path))
