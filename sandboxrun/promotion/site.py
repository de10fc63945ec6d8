"""Where a promotion happens."""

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
