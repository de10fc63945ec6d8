"""Sets of names that live in a database, since a history can have more objects and paths than fit in memory."""

import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

_SORTED_NAMES = 100_000  # a table takes names much faster in order
_MAX_PARAMETERS = 999  # of one statement, in older versions of SQLite
_CODEC = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class StoredSet:
    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database, self._table = database, table
        database.execute(f"create table if not exists {table} (name blob primary key) without rowid")

    def __iter__(self) -> Iterator[str]:
        return self._select(f"select name from {self._table}", [])

    def add(self, names: Iterable[str]) -> None:
        for batch in batches(names, _SORTED_NAMES):
            for rows, values in _as_rows(sorted(batch)):
                self._database.execute(f"insert or ignore into {self._table} values {rows}", values)

    def lacking(self, names: Iterable[str]) -> Iterator[str]:
        """Yield those of the names that are not in the set."""
        for rows, values in _as_rows(names):
            query = f"select column1 from (values {rows}) where column1 not in {self._table}"
            yield from list(self._select(query, values))  # the caller may add to the set meanwhile

    def has_all(self, names: Iterable[str]) -> bool:
        return next(self.lacking(names), None) is None

    def with_prefix(self, prefix: str) -> Iterator[str]:
        """Yield the names that start with the prefix, whose last character must be ASCII."""
        bounds = [os.fsencode(prefix), os.fsencode(prefix[:-1] + chr(ord(prefix[-1]) + 1))]
        return self._select(f"select name from {self._table} where name >= ? and name < ?", bounds)

    def clear(self) -> None:
        self._database.execute(f"delete from {self._table}")

    def _select(self, query: str, values: Sequence[bytes | bytearray]) -> Iterator[str]:
        encoding, errors = _CODEC
        return (name.decode(encoding, errors) for (name,) in self._database.execute(query, values))


def batches(names: Iterable[str], size: int) -> Iterator[list[str]]:
    rest = iter(names)
    while batch := list(islice(rest, size)):
        yield batch


def _as_rows(names: Iterable[str]) -> Iterator[tuple[str, list[bytearray]]]:
    """Yield the placeholders and the values for one statement at a time. SQLite binds a bytearray faster than bytes."""
    encoding, errors = _CODEC
    for batch in batches(names, _MAX_PARAMETERS):
        yield ",".join(["(?)"] * len(batch)), [bytearray(name, encoding, errors) for name in batch]
