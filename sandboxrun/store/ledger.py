"""Opening the ledger: the one in the state folder, or the one that several machines share."""

from collections.abc import Mapping

from sandboxrun.store.sqlite_ledger import VARIABLE, BadLedger, Ledger
lazy from sandboxrun.store.postgres_ledger import SharedLedger


def is_shared(environ: Mapping[str, str]) -> bool:
    return bool(environ.get(VARIABLE, "").strip())


def open_ledger(state: str, environ: Mapping[str, str]) -> Ledger:
    return open_shared(state, environ) if is_shared(environ) else Ledger(state)


def open_shared(state: str, environ: Mapping[str, str]) -> Ledger:
    url = environ[VARIABLE].strip()
    if not url.startswith(("postgresql://", "postgres://")):  # it may hold a password, so the error does not show it
        raise BadLedger(f"{VARIABLE} must start with postgresql://", "correct it, or unset it to use SQLite")
    return SharedLedger(state, url)
