"""What the command may see of a checkout's history, and the inputs that decide it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct

from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.tree import remove
from sandboxrun.git.refs import RefFiles
from sandboxrun.judge.rules import Rules
from sandboxrun.repo.blobs import blob_id
from sandboxrun.repo.git import Checkout
from sandboxrun.secrets.credentials import PLACEHOLDER
from sandboxrun.workspace.survey import Survey

STAND_IN = f"{PLACEHOLDER}0\n".encode()


class HistoryRequest(Struct, frozen=True):
    checkout: Checkout
    rules: Rules
    survey: Survey
    head: str | None
    index: str  # the path of our copy of the index
    places: list[str]  # the checkouts that share this history
    withheld: str  # a reason to show no history, whatever it holds
    folder: str  # where the view is cached

    @property
    def hidden_here(self) -> list[str]:
        """The paths that are hidden now, relative to their checkout."""
        return self._relative(self.survey.hidden)

    @property
    def masked_here(self) -> list[str]:
        return self._relative(self.survey.masked)

    def _relative(self, paths: Iterable[str]) -> list[str]:
        prefixes = [place and place + "/" for place in self.places]
        return sorted({path[len(top) :] for path in paths for top in prefixes if path.startswith(top)})


class HistoryView(Struct, frozen=True):
    shared: tuple[str, ...] = ()  # the indexes of the host's packs that are shown as they are
    is_cut: bool = False  # whether the history is replaced by one commit
    cause: str = ""  # why it was cut, if not because of a hidden path
    hidden: tuple[str, ...] = ()  # the hidden paths in the index and the history
    stand_in: str | None = None  # the commit that replaces the history
    own: tuple[str, ...] = ()  # the objects that were made for that commit
    withheld: tuple[str, ...] = ()  # the secret blobs of a whole history, each of which reads as STAND_IN
    withholds_lfs: bool = False  # whether one of them points to an LFS object
    has_index: bool = False  # whether the cache holds an index that must replace the user's


def copy_index(source: str, target: str) -> None:
    """Copy an index with its mtime, which git uses to tell which entries it can trust."""
    remove(target)
    with suppress(FileNotFoundError):  # a new repository has no index
        copy_file((None, os.path.realpath(source)), (None, target), 0o600)


def with_replacements(references: RefFiles, withheld: Sequence[str]) -> RefFiles:
    """Add a reference for each withheld blob that makes git read the stand-in instead, so no commit's id changes."""
    if not withheld:
        return references
    stand_in, names = blob_id(len(withheld[0]), STAND_IN), {f"refs/replace/{id_}" for id_ in withheld}
    # Without its header, the file need not be sorted.
    lines = (line for line in references.get("packed-refs", "").splitlines() if not line.startswith("#"))
    packed = [*(line for line in lines if line.partition(" ")[2] not in names), *(f"{stand_in} {n}" for n in names)]
    return references | {"packed-refs": "".join(line + "\n" for line in packed)}
