"""What the command may see of a checkout's history, and all that decides this."""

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
    index: str  # our copy of it
    places: list[str]  # the checkouts that share this history
    withheld: str  # a reason to show no history, whatever it holds
    folder: str  # of the cache

    @property
    def hidden_here(self) -> list[str]:
        """The paths that are hidden for more than their name, as git spells them."""
        others = [path for path in self.survey.hidden if not self.rules.hides(path, False)]
        prefixes = [place and place + "/" for place in self.places]
        return sorted({path[len(top) :] for path in others for top in prefixes if path.startswith(top)})


class HistoryView(Struct, frozen=True):
    shared: tuple[str, ...] = ()  # the indexes of the host's packs that can be shown as they are
    is_cut: bool = False  # to one commit
    cause: str = ""  # of the cut, where that is no hidden path
    hidden: tuple[str, ...] = ()  # the hidden paths in the index and the history
    stand_in: str | None = None  # the one commit
    own: tuple[str, ...] = ()  # the objects that were made for it


def copy_index(source: str, target: str) -> None:
    """With its time, by which git tells which entries it can trust."""
    remove(target)
    with suppress(FileNotFoundError):
        copy_file((None, os.path.realpath(source)), (None, target), 0o600)
