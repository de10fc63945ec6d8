"""The ledger that machines share, in PostgreSQL. It also holds their common audit chain."""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from sandboxrun.store.sqlite_ledger import TABLES, VARIABLE, BadLedger, Ledger, Unreachable, storable

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise BadLedger(f"{VARIABLE} needs psycopg", "install the extra: pip install 'sandboxrun[postgres]'") from None

_RECORDS = "CREATE TABLE IF NOT EXISTS sandboxrun_records (number BIGINT PRIMARY KEY, hash TEXT, line TEXT)"
_DEFAULTS = {"connect_timeout": "3", "application_name": "sandboxrun"}
_ANSWER_SECONDS = 30


class SharedLedger(Ledger):
    """The ledger in PostgreSQL. Locks in this machine's own ledger apply as well."""

    _BEGIN = (
        "BEGIN ISOLATION LEVEL READ COMMITTED;"  # so that we see what the lock's last holder wrote
        " SET LOCAL idle_in_transaction_session_timeout = '10s';"  # a frozen machine must not stop the others
        f" SELECT pg_advisory_xact_lock({int.from_bytes(b'sandboxr')})"
    )

    def __init__(self, state: str, url: str) -> None:
        super().__init__(state)
        self._state = state
        self._settings: dict[str, Any] = _DEFAULTS | _parse(url) | {"client_encoding": "utf8"}

    def _create_tables(self) -> None:
        if not self.execute("SELECT to_regclass('sandboxrun_records')")[0][0]:  # only their owner may run these again
            for statement in (*TABLES, _RECORDS):
                self.execute(statement)

    def _is_blank(self) -> bool:
        return False

    def execute(self, statement: str, *values: object) -> list[Any]:
        try:
            self._connection = self._connection or psycopg.connect(
                autocommit=True, prepare_threshold=None, **self._settings
            )
            with _deadline(self._connection.fileno()):
                cursor = self._connection.execute(statement.replace("?", "%s"), [*map(storable, values)] or None)
            return list(cursor) if cursor.description else []
        except (psycopg.Error, UnicodeError, OSError) as error:
            self.close()
            cause = " ".join(str(error).partition("\n")[0].split())
            raise Unreachable(f"cannot use the shared ledger: {cause}", f"check {VARIABLE} and its server") from None

    def read(self, query: str, *values: object) -> list[Any]:
        """Run a query. Once the format has been checked this takes no lock, so that it keeps no writer waiting."""
        return self.execute(query, *values) if self._connection else super().read(query, *values)

    def now(self) -> float:
        return float(self.execute("SELECT extract(epoch FROM clock_timestamp())")[0][0])

    def lock(self, scope: str, name: str, reason: str) -> None:
        try:
            super().lock(scope, name, reason)
        except Unreachable as error:
            with closing(Ledger(self._state)) as own:
                own.lock(scope, name, reason)
            raise Unreachable(f"the {name} lock holds on this machine only: {error.message}", error.hint) from None

    def unlock(self, scope: str, name: str) -> None:
        super().unlock(scope, name)
        with closing(Ledger(self._state)) as own:
            if own.why_locked(scope, name) is not None:
                own.unlock(scope, name)

    def why_locked(self, scope: str, name: str) -> str | None:
        if (reason := super().why_locked(scope, name)) is not None:
            return reason
        with closing(Ledger(self._state)) as own:
            return own.why_locked(scope, name)


def _parse(url: str) -> dict[str, Any]:
    """Parse the URL without ever showing it. A stray @ or / would make libpq take a password for a host or port."""
    with suppress(psycopg.Error, UnicodeError):  # not logged, because libpq's messages quote the URL
        if re.fullmatch(r"\w+://([^@/]*@)?[^@\0]*", url):
            return conninfo_to_dict(url)
    hint = "write postgresql://USER:PASSWORD@HOST/DATABASE, with @ / % and spaces in a password as %40 %2F %25 %20"
    raise BadLedger(f"{VARIABLE} is not a well-formed URL", hint)


@contextmanager
def _deadline(fd: int) -> Iterator[None]:
    """Shut the connection down if the block takes too long. libpq would wait for ever on a silent server."""

    def hang_up() -> None:
        with suppress(OSError):  # ENOTCONN, if the server has hung up already
            connection.shutdown(socket.SHUT_RDWR)

    with socket.socket(fileno=os.dup(fd)) as connection:
        timer = threading.Timer(_ANSWER_SECONDS, hang_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
