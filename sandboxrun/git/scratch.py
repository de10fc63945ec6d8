"""The command's scratch .git. It copies a few files of the user's, and mounts the visible objects read-only."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs import clock, stored
from sandboxrun.fs.durable import locked
from sandboxrun.fs.paths import ancestors, is_within, join, relocated
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git import refs
from sandboxrun.git.settings import config_text, rule_files
from sandboxrun.git.view import HistoryRequest, HistoryView, copy_index
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind
from sandboxrun.repo.git import Checkout, as_lines, read_or_empty, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets import files as secret_files
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

ORIGIN = "info/origin"  # holds the path of the checkout, to identify a nested scratch .git after a move
_SHOWN = 3


class GitBaseline(Struct, frozen=True):
    """The state of one scratch .git before the command started."""

    path: str  # the checkout's path in the repository
    head: str | None  # the user's HEAD
    refs: refs.RefFiles
    view: HistoryView
    packs: str  # the folder with the packs that we made

    @property
    def base(self) -> str | None:
        return self.view.stand_in or self.head


def make_scratch_gits(repository: Repository, run: RunFolder, moves: Mapping[str, str]) -> tuple[list[Bind], list[str]]:
    """Give each visible checkout a .git of its own in the workspace. Return the mounts, and notes for the summary."""
    baselines: list[GitBaseline] = []
    mounts: list[Bind] = []
    for checkout in repository.checkouts:
        if not _is_hidden(repository.survey, checkout):
            packs = f"{run.scratch}/objects-{len(baselines)}/pack"
            baselines.append(_make(repository, run, checkout, packs, mounts, moves))
    with Tree(run.files) as tree:
        parents = {folder for baseline in baselines for folder in ancestors(join(baseline.path, ".git"))}
        copy_folder_modes(repository.survey, tree, parents)
    stored.save(run.git_baselines, baselines, sync=False)
    return mounts, [_why_cut(repository.rules, baseline) for baseline in baselines if baseline.view.is_cut]


def _is_hidden(survey: Survey, checkout: Checkout) -> bool:
    return survey.is_hidden(join(checkout.path, ".git")) or _lies_hidden(survey, checkout.common_dir)


def _lies_hidden(survey: Survey, place: str) -> bool:
    return is_within(place, survey.repo) and survey.is_hidden(place[len(survey.repo) + 1 :])


def _make(
    repository: Repository, run: RunFolder, checkout: Checkout, packs: str, mounts: list[Bind], moves: Mapping[str, str]
) -> GitBaseline:
    scratch = os.path.join(run.files, checkout.path, ".git")
    index = f"{scratch}/index"
    os.makedirs(f"{scratch}/refs")
    # The references and the index are read before the search, so that it covers every object that they name.
    references = refs.host_refs(checkout)
    copy_index(f"{checkout.git_dir}/index", index)
    head = refs.tips(references).get("HEAD")
    view = _open_view(_request(repository, f"{run.repo_folder}/git", checkout, head, index), packs)
    files = {"info/sparse-checkout": read_or_empty(f"{checkout.git_dir}/info/sparse-checkout")}
    if view.is_cut:
        branch = refs.current_branch(references)
        references = {"HEAD": references["HEAD"]}
        if head:
            references[branch or "HEAD"] = f"{view.stand_in}\n"
    else:
        files["shallow"] = read_or_empty(f"{checkout.common_dir}/shallow")
        for name in os.listdir(checkout.git_dir):
            if name.startswith("sharedindex.") or name == "MERGE_HEAD":
                files[name] = read_or_empty(f"{checkout.git_dir}/{name}")
    own = f"{RUNTIME_FOLDER}/objects/{len(mounts)}"
    stores = [own, f"{own}-host"] if view.shared else [own]
    mounts.append(Bind(packs, f"{own}/pack"))
    # Packs are mounted one by one, because a pack that the host writes during the run has not been searched.
    shared = (idx.removesuffix(".idx") + ending for idx in view.shared for ending in (".idx", ".pack"))
    mounts += [Bind(file, f"{own}-host/pack/{os.path.basename(file)}") for file in shared]
    files |= {name: os.fsencode(text) for name, text in references.items()}
    files |= rule_files(checkout, repository.caller.environ)
    files["config"] = config_text(checkout, repository.caller.environ)
    files[ORIGIN] = os.fsencode(checkout.path)
    files["objects/info/alternates"] = as_lines(relocated(store, moves) for store in stores)
    write_files(scratch, {name: content for name, content in files.items() if content})
    os.utime(f"{scratch}/config", (0, 0))  # its atime then shows whether git was used at all
    return GitBaseline(checkout.path, head, references, view, packs)


def _request(repository: Repository, cache: str, checkout: Checkout, head: str | None, index: str) -> HistoryRequest:
    survey, rules = repository.survey, repository.rules
    sharing = [other for other in repository.checkouts if other.stores[0] in checkout.stores]
    is_withheld = any(_is_hidden(survey, c) for c in sharing) or any(_lies_hidden(survey, s) for s in checkout.stores)
    withheld = "it shares its objects with a hidden repository" if is_withheld else ""
    # Each set of rules has its own cache, so that switching between policies stays fast.
    folder = f"{cache}/{zlib.crc32(ascii((checkout.path, _patterns(rules))).encode()):08x}"
    places = sorted(other.path for other in sharing)
    return HistoryRequest(checkout, rules, survey, head, index, places, withheld, folder)


def _why_cut(rules: Rules, baseline: GitBaseline) -> str:
    note = f"git showed a one-commit history{baseline.path and f' in {baseline.path}'}: "
    if baseline.view.cause:
        return note + baseline.view.cause
    paths = [join(baseline.path, path) for path in baseline.view.hidden]
    note += f"the index or the history holds the hidden {', '.join(paths[:_SHOWN])}"
    if len(paths) > _SHOWN:
        note += ", …"
    if fixtures := [path for path in paths if not rules.hide.match(path)][: 4 * _SHOWN]:
        listed = (p if p.replace("/", "").replace(".", "").isalnum() else stored.to_json(p) for p in fixtures)
        note += f". For a harmless fixture, add to the policy: reveal: [{', '.join(listed)}]"
    return note


def _open_view(request: HistoryRequest, packs: str) -> HistoryView:
    """Load or build the view, and link our packs of it into `packs`. For a cut history, also replace the index."""
    folder = request.folder
    os.makedirs(folder, 0o700, exist_ok=True)
    with locked(folder):
        key, state = _key(request), _state(request)
        known_key, known_state, view = None, None, HistoryView()
        with log.best_effort("load the cached history view", FileNotFoundError, HostError):
            known_key, known_state, view = stored.load(f"{folder}/view.json", tuple[str, str | None, HistoryView])
        if key != known_key or state is None or state != known_state:
            from sandboxrun.git.search import build_view

            # Without view.json the rest of the cache is not trusted, so a crash cannot leave a partial one in use.
            for name in os.listdir(folder) if key != known_key else ["view.json"]:
                remove(f"{folder}/{name}")
            view = build_view(request)
            stored.save(f"{folder}/view.json", (key, state, view), sync=False)
        cached = f"{folder}/{'cut' if view.is_cut else 'whole'}"
        os.makedirs(packs)
        for name in os.listdir(cached):
            if name.startswith("pack-"):
                os.link(f"{cached}/{name}", f"{packs}/{name}")
        if view.is_cut:
            copy_index(f"{folder}/index", request.index)
    return view


def _patterns(rules: Rules) -> list[list[str]]:
    return [[rule.value for rule in rules.hide.rules], sorted(rules.revealed)]


def _key(request: HistoryRequest) -> str:
    """Describe everything that decides whether a name is hidden."""
    code = [os.stat(file).st_ctime_ns for file in (__file__, builtin.__file__, secret_files.__file__)]
    virtualenvs = sorted(path for path in request.survey.virtualenvs if request.rules.hides(path, True))
    return ascii((code, request.checkout.git_dir, request.places, _patterns(request.rules), virtualenvs))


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
    return ascii((request.head, request.withheld, request.hidden_here, stamps))
