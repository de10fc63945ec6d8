"""What the command may see of a checkout's history, and the inputs that decide it."""

import os
from contextlib import suppress

from msgspec import Struct

from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.tree import remove
from sandboxrun.judge.rules import Rules
from sandboxrun.repo.git import Checkout
from sandboxrun.workspace.survey import Survey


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
        """The paths that are hidden for another reason than their name, relative to their checkout."""
        others = [path for path in self.survey.hidden if not self.rules.hides(path, False)]
        prefixes = [place and place + "/" for place in self.places]
        return sorted({path[len(top) :] for path in others for top in prefixes if path.startswith(top)})


class HistoryView(Struct, frozen=True):
    shared: tuple[str, ...] = ()  # the indexes of the host's packs that are shown as they are
    is_cut: bool = False  # whether the history is replaced by one commit
    cause: str = ""  # why it was cut, if not because of a hidden path
    hidden: tuple[str, ...] = ()  # the hidden paths in the index and the history
    stand_in: str | None = None  # the commit that replaces the history
    own: tuple[str, ...] = ()  # the objects that were made for that commit


def copy_index(source: str, target: str) -> None:
    """Copy an index with its mtime, which git uses to tell which entries it can trust."""
    remove(target)
    with suppress(FileNotFoundError):  # a new repository has no index
        copy_file((None, os.path.realpath(source)), (None, target), 0o600)
