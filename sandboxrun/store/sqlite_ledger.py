"""The ledger of what runs must agree on: quota charges, locked tasks and lockdown."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
lazy import sqlite3

from sandboxrun.errors import HostError

VARIABLE = "SANDBOXRUN_LEDGER"
VERSION = 1
TABLES = (
    "CREATE TABLE IF NOT EXISTS sandboxrun_format (version INTEGER)",
    "CREATE TABLE IF NOT EXISTS sandboxrun_charges"
    " (scope TEXT, account TEXT, who TEXT, receipt TEXT, amount INTEGER, moment DOUBLE PRECISION)",
    "CREATE INDEX IF NOT EXISTS sandboxrun_charges_by_time ON sandboxrun_charges (scope, account, moment)",
    "CREATE TABLE IF NOT EXISTS sandboxrun_locks (scope TEXT, name TEXT, reason TEXT, PRIMARY KEY (scope, name))",
)


class BadLedger(HostError):
    """The shared ledger is named wrongly, or its driver is missing."""


class Unreachable(HostError):
    """The shared ledger does not answer, or refuses."""


class Ledger:
    """The ledger in SQLite, in the state folder. It is opened at first use, and not at all if it was never written."""

    _BEGIN = "BEGIN IMMEDIATE"

    def __init__(self, state: str) -> None:
        self._path = os.path.join(state, "ledger.sqlite")
        self._connection: Any = None

    def _create_tables(self) -> None:
        for statement in TABLES:
            self.execute(statement)

    def _is_blank(self) -> bool:
        return not os.path.exists(self._path)

    def execute(self, statement: str, *values: object) -> list[Any]:
        try:
            self._connection = self._connection or sqlite3.connect(self._path, timeout=60, isolation_level=None)
            return list(self._connection.execute(statement, [storable(value) for value in values]))
        except sqlite3.Error as error:
            hint = "restore that file, or free space"
            raise HostError(f"cannot use the ledger {self._path}: {error}", hint) from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block as a transaction, while everyone else who shares the ledger waits."""
        self.execute(self._BEGIN)
        try:
            self._create_tables()
            if not (rows := self.execute("SELECT version FROM sandboxrun_format")):
                self.execute("INSERT INTO sandboxrun_format VALUES (?)", VERSION)
            elif rows[0][0] > VERSION:
                raise HostError("the ledger was written by a later sandboxrun", "upgrade sandboxrun to use it")
            yield
            self.execute("COMMIT")
        except BaseException:
            self.close()  # closing rolls the transaction back
            raise

    def read(self, query: str, *values: object) -> list[Any]:
        with self.transaction():
            return self.execute(query, *values)

    def now(self) -> float:
        """Return the time by the clock that all users of the ledger share."""
        return time.time()

    def charges(self, scope: str, account: str, user: str | None, since: float) -> Sequence[tuple[float, int]]:
        """List a user's charges, or everyone's for None, oldest first. Call this within a transaction."""
        query = "SELECT moment, amount, who FROM sandboxrun_charges WHERE scope = ? AND account = ? AND moment > ?"
        rows = self.execute(query + " ORDER BY moment", scope, account, since)
        return [(moment, amount) for moment, amount, who in rows if user is None or who == storable(user)]

    def charge(self, scope: str, account: str, user: str, receipt: str, amount: int) -> None:
        """Add a charge. Call this within a transaction."""
        row = (scope, account, user, receipt, amount, self.now())
        self.execute("INSERT INTO sandboxrun_charges VALUES (?, ?, ?, ?, ?, ?)", *row)

    def refund(self, receipt: str) -> None:
        if not self._is_blank():
            with self.transaction():
                self.execute("DELETE FROM sandboxrun_charges WHERE receipt = ?", receipt)

    def lock(self, scope: str, name: str, reason: str) -> None:
        statement = "INSERT INTO sandboxrun_locks VALUES (?, ?, ?) ON CONFLICT (scope, name) DO UPDATE SET reason = ?"
        with self.transaction():
            self.execute(statement, scope, name, reason, reason)

    def unlock(self, scope: str, name: str) -> None:
        with self.transaction():
            self.execute("DELETE FROM sandboxrun_locks WHERE scope = ? AND name = ?", scope, name)

    def why_locked(self, scope: str, name: str) -> str | None:
        if self._is_blank():
            return None
        rows = self.read("SELECT reason FROM sandboxrun_locks WHERE scope = ? AND name = ?", scope, name)
        return str(rows[0][0]) if rows else None


def storable(value: object) -> object:
    """Escape the bytes of a path or an argument that are not UTF-8, because databases refuse them."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
