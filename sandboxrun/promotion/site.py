"""Where a promotion happens."""

import os

from msgspec import Struct

FILES = "files"  # in a run's folder: the new content that has not landed, under its own paths
UNDO = "undo"  # what landing displaced, likewise
SPARED = "spared"  # what a rollback could not put back, because someone had edited its place
BAY = "bay"  # content in transit
TEMPORARY = ".sandboxrun-"  # how the name of a bay in the repository starts


class Site(Struct, frozen=True):
    repo: str
    state: str  # the repository's state folder: its lock, and the journal
    run: str


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def journal_file(state: str) -> str:
    return f"{state}/journal.json"


def needs_recovery(state: str) -> bool:
    """Also true while another process is promoting; `recover`, under the lock, then finds nothing."""
    return os.access(journal_file(state), os.F_OK)
