"""The cache of what the command may see of a history, which spares most runs any search."""

import os
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs import clock, stored
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import names_in
from sandboxrun.fs.tree import remove
from sandboxrun.git.view import HistoryRequest, HistoryView, copy_index
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.secrets import files as secret_files
from sandboxrun.secrets import table
lazy from sandboxrun.git.building import build_view


def open_view(request: HistoryRequest, packs: str) -> HistoryView:
    """Load or build the view, and link its packs into `packs`. Replace the index too, if it names a secret."""
    folder = request.folder
    os.makedirs(folder, 0o700, exist_ok=True)
    with locked(folder):
        key, state = _key(request), _state(request)
        known_key, known_state, view = None, None, HistoryView()
        with log.best_effort("load the cached history view", FileNotFoundError, HostError):
            known_key, known_state, view = stored.load(f"{folder}/view.json", tuple[str, str | None, HistoryView])
        is_intact = known_key == key + _fingerprint(folder)
        if not is_intact or state is None or state != known_state:
            # Without view.json the rest of the cache is not trusted, so a crash cannot leave a partial one in use.
            for name in ["view.json"] if is_intact else os.listdir(folder):
                remove(f"{folder}/{name}")
            view = build_view(request)
            stored.save(f"{folder}/view.json", (key + _fingerprint(folder), state, view), sync=False)
        os.makedirs(packs)
        for part in ["cut"] if view.is_cut else ["whole", "stand-ins"]:
            for name in names_in(f"{folder}/{part}"):
                if name.startswith("pack-"):
                    os.link(f"{folder}/{part}/{name}", f"{packs}/{name}")
        if view.is_cut or view.has_index:
            copy_index(f"{folder}/index", request.index)
    return replace(view, shared=tuple(index for index in view.shared if not _link_pack(index, packs)))


def _link_pack(index: str, packs: str) -> bool:
    """Hard-link a pack of the host's, which then outlasts a `git gc`. Tell whether the filesystem allows that."""
    try:
        for file in (index.removesuffix(".idx") + ".pack", index):
            with suppress(FileExistsError):  # a pack's name says what it holds
                os.link(file, f"{packs}/{os.path.basename(file)}")
    except FileNotFoundError:
        raise
    except OSError:
        return False
    return True


def _fingerprint(folder: str) -> str:
    """Describe the cache's files, so that one that was damaged or deleted is noticed."""
    parts = (f"{folder}/{part}" for part in ("", "whole", "cut", "stand-ins"))
    paths = [f"{part}/{name}" for part in parts for name in sorted(names_in(part))]
    statuses = (os.stat(path) for path in paths if not path.endswith("/view.json"))
    return ascii([(status.st_size, status.st_mtime_ns) for status in statuses])


def hiding_patterns(rules: Rules) -> list[list[str]]:
    return [[rule.value for rule in rules.hide.rules], sorted(rules.revealed)]


def _key(request: HistoryRequest) -> str:
    """Describe everything that decides whether a name is hidden."""
    own = (f"{os.path.dirname(__file__)}/{name}.py" for name in ("building", "search", "versions", "withholding"))
    code = [os.stat(file).st_ctime_ns for file in (*own, builtin.__file__, secret_files.__file__, table.__file__)]
    virtualenvs = sorted(path for path in request.survey.virtualenvs if request.rules.hides(path, True))
    return ascii((code, request.checkout.git_dir, request.places, hiding_patterns(request.rules), virtualenvs))


def _state(request: HistoryRequest) -> str | None:
    """Return text that changes with every new object, index or HEAD, or None while a change could go unnoticed."""
    checkout, stamps = request.checkout, []
    folders = [f"{store}/{name}" for store in checkout.stores for name in sorted(os.listdir(store))]
    for path in (f"{checkout.git_dir}/index", *folders):
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if clock.is_after(status.st_ctime_ns, request.survey.started):
                return None
            stamps.append((status.st_ino, status.st_ctime_ns))
    return ascii((request.head, request.withheld, request.hidden_here, request.masked_here, stamps))
