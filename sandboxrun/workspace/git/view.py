"""What the command may see of a checkout's objects, and the cache that spares working it out on every run."""

import os
import zlib
from contextlib import suppress

from msgspec import Struct

from sandboxrun.errors import HostError
from sandboxrun.fs import clock, stored
from sandboxrun.fs.content import copy_file
from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import remove
from sandboxrun.policy import builtin
from sandboxrun.policy.rules import Rules
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.survey import Survey


class Question(Struct, frozen=True):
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


class View(Struct, frozen=True):
    shared: tuple[str, ...] = ()  # the indexes of the host's packs that can be shown as they are
    is_cut: bool = False  # to one commit
    cause: str = ""  # of the cut, where that is no hidden path
    hidden: tuple[str, ...] = ()  # the hidden paths in the index and the history
    stand_in: str | None = None  # the one commit
    own: tuple[str, ...] = ()  # the objects that were made for it


def open_view(question: Question, packs: str) -> View:
    """Links the packs of our own that belong to the view into `packs`, and puts a cut view's index in place."""
    folder = question.folder
    os.makedirs(folder, 0o700, exist_ok=True)
    with locked(folder):
        key, state = _key(question), _state(question)
        known_key, known_state, view = None, None, View()
        with suppress(FileNotFoundError, HostError):
            known_key, known_state, view = stored.load(f"{folder}/view.json", tuple[str, str | None, View])
        if key != known_key or state is None or state != known_state:
            from sandboxrun.workspace.git.vetting import vet

            # Without view.json nothing else here is believed, so a crash from now on leaves no half of a cache.
            for name in os.listdir(folder) if key != known_key else ["view.json"]:
                remove(f"{folder}/{name}")
            view = vet(question)
            stored.save(f"{folder}/view.json", (key, state, view), sync=False)
        stock = f"{folder}/{'cut' if view.is_cut else 'whole'}"
        os.makedirs(packs)
        for name in os.listdir(stock):
            if name.startswith("pack-"):
                os.link(f"{stock}/{name}", f"{packs}/{name}")
        if view.is_cut:
            copy_index(f"{folder}/index", question.index)
    return view


def copy_index(source: str, target: str) -> None:
    """With its time, by which git tells which entries it can trust."""
    remove(target)
    with suppress(FileNotFoundError):
        copy_file((None, os.path.realpath(source)), (None, target), 0o600)


def cache_folder(repo_folder: str, checkout: Checkout, rules: Rules) -> str:
    """One for each set of rules, so that taking turns between policies stays fast."""
    return f"{repo_folder}/git/{zlib.crc32(ascii((checkout.path, _patterns(rules))).encode()):08x}"


def _patterns(rules: Rules) -> list[list[str]]:
    return [[rule.pattern for rule in rules.hide.rules], sorted(rules.revealed)]


def _key(question: Question) -> str:
    """All that decides whether a name is hidden."""
    code = [os.stat(file).st_ctime_ns for file in (__file__, builtin.__file__)]
    virtualenvs = sorted(path for path in question.survey.virtualenvs if question.rules.hides(path, True))
    return ascii((code, question.checkout.git_dir, question.places, _patterns(question.rules), virtualenvs))


def _state(question: Question) -> str | None:
    """Changes with every new object, index or HEAD. None while it could change again unnoticed."""
    checkout, stamps = question.checkout, []
    folders = [f"{store}/{name}" for store in checkout.stores for name in sorted(os.listdir(store))]
    for path in (f"{checkout.git_dir}/index", *folders):
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if clock.is_after(status.st_ctime_ns, question.survey.started):
                return None
            stamps.append((status.st_ino, status.st_ctime_ns))
    return ascii((question.head, question.withheld, question.hidden_here, stamps))
