"""The command's .git: built from a short list of the user's, with the objects that it may see mounted read-only."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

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
from sandboxrun.linux.mounts import OWN, Bind
from sandboxrun.repo.git import Checkout, as_lines, read_or_empty, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets import files as secret_files
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

ORIGIN = "info/origin"  # in a nested scratch .git, the path of its checkout, by which it is known after a move
_SHOWN = 3


class GitBaseline(Struct, frozen=True):
    """How one scratch .git began."""

    path: str  # of its checkout
    head: str | None  # the user's
    refs: refs.RefFiles
    view: HistoryView
    packs: str  # the folder of our own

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
    os.makedirs(f"{scratch}/refs")
    # These come before the search, which then covers all that they name.
    references = refs.host_refs(checkout)
    copy_index(f"{checkout.git_dir}/index", f"{scratch}/index")
    head = refs.tips(references).get("HEAD")
    view = open_view(_request(repository, run, checkout, head, f"{scratch}/index"), packs)
    files = {"info/sparse-checkout": read_or_empty(f"{checkout.git_dir}/info/sparse-checkout")}
    if view.is_cut:
        branch = refs.current_branch(references)
        references = {"HEAD": references["HEAD"]} | ({branch or "HEAD": f"{view.stand_in}\n"} if head else {})
    else:
        files["shallow"] = read_or_empty(f"{checkout.common_dir}/shallow")
        for name in os.listdir(checkout.git_dir):
            if name.startswith("sharedindex.") or name == "MERGE_HEAD":
                files[name] = read_or_empty(f"{checkout.git_dir}/{name}")
    stores = [f"{OWN}/objects/{len(mounts)}", *([f"{OWN}/objects/{len(mounts)}-host"] if view.shared else [])]
    mounts.append(Bind(packs, f"{stores[0]}/pack"))
    # One by one, since a pack that the host writes during the run has not been searched.
    shared = (index.removesuffix(".idx") + ending for index in view.shared for ending in (".idx", ".pack"))
    mounts += [Bind(file, f"{stores[-1]}/pack/{os.path.basename(file)}") for file in shared]
    files |= {name: os.fsencode(text) for name, text in references.items()} | rule_files(
        checkout, repository.caller.environ
    )
    files |= {
        "config": config_text(checkout, repository.caller.environ),
        ORIGIN: os.fsencode(checkout.path),
        "objects/info/alternates": as_lines(relocated(store, moves) for store in stores),
    }
    write_files(scratch, {name: content for name, content in files.items() if content})
    os.utime(f"{scratch}/config", (0, 0))  # so that it shows whether git was used at all
    return GitBaseline(checkout.path, head, references, view, packs)


def _request(
    repository: Repository, run: RunFolder, checkout: Checkout, head: str | None, index: str
) -> HistoryRequest:
    survey = repository.survey
    sharing = [other for other in repository.checkouts if other.stores[0] in checkout.stores]
    is_withheld = any(_is_hidden(survey, c) for c in sharing) or any(_lies_hidden(survey, s) for s in checkout.stores)
    withheld = "it shares its objects with a hidden repository" if is_withheld else ""
    places, folder = sorted(c.path for c in sharing), cache_folder(run.repo_folder, checkout, repository.rules)
    return HistoryRequest(checkout, repository.rules, survey, head, index, places, withheld, folder)


def _why_cut(rules: Rules, baseline: GitBaseline) -> str:
    note = f"git showed a one-commit history{baseline.path and f' in {baseline.path}'}: "
    if baseline.view.cause:
        return note + baseline.view.cause
    paths = [join(baseline.path, path) for path in baseline.view.hidden]
    note += f"the index or the history holds the hidden {', '.join(paths[:_SHOWN])}{', …' * (len(paths) > _SHOWN)}"
    if fixtures := [path for path in paths if not rules.hide.match(path)][: 4 * _SHOWN]:
        listed = (
            path if path.replace("/", "").replace(".", "").isalnum() else stored.to_json(path) for path in fixtures
        )
        note += f". For a harmless fixture, add to the policy: reveal: [{', '.join(listed)}]"
    return note


def open_view(request: HistoryRequest, packs: str) -> HistoryView:
    """Links the packs of our own that belong to the view into `packs`, and puts a cut view's index in place."""
    folder = request.folder
    os.makedirs(folder, 0o700, exist_ok=True)
    with locked(folder):
        key, state = _key(request), _state(request)
        known_key, known_state, view = None, None, HistoryView()
        with suppress(FileNotFoundError, HostError):
            known_key, known_state, view = stored.load(f"{folder}/view.json", tuple[str, str | None, HistoryView])
        if key != known_key or state is None or state != known_state:
            from sandboxrun.git.vetting import vet

            # Without view.json nothing else here is believed, so a crash from now on leaves no half of a cache.
            for name in os.listdir(folder) if key != known_key else ["view.json"]:
                remove(f"{folder}/{name}")
            view = vet(request)
            stored.save(f"{folder}/view.json", (key, state, view), sync=False)
        stock = f"{folder}/{'cut' if view.is_cut else 'whole'}"
        os.makedirs(packs)
        for name in os.listdir(stock):
            if name.startswith("pack-"):
                os.link(f"{stock}/{name}", f"{packs}/{name}")
        if view.is_cut:
            copy_index(f"{folder}/index", request.index)
    return view


def cache_folder(repo_folder: str, checkout: Checkout, rules: Rules) -> str:
    """One for each set of rules, so that taking turns between policies stays fast."""
    return f"{repo_folder}/git/{zlib.crc32(ascii((checkout.path, _patterns(rules))).encode()):08x}"


def _patterns(rules: Rules) -> list[list[str]]:
    return [[rule.value for rule in rules.hide.rules], sorted(rules.revealed)]


def _key(request: HistoryRequest) -> str:
    """All that decides whether a name is hidden."""
    code = [os.stat(file).st_ctime_ns for file in (__file__, builtin.__file__, secret_files.__file__)]
    virtualenvs = sorted(path for path in request.survey.virtualenvs if request.rules.hides(path, True))
    return ascii((code, request.checkout.git_dir, request.places, _patterns(request.rules), virtualenvs))


def _state(request: HistoryRequest) -> str | None:
    """Changes with every new object, index or HEAD. None while it could change again unnoticed."""
    checkout, stamps = request.checkout, []
    folders = [f"{store}/{name}" for store in checkout.stores for name in sorted(os.listdir(store))]
    for path in (f"{checkout.git_dir}/index", *folders):
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if clock.is_after(status.st_ctime_ns, request.survey.started):
                return None
            stamps.append((status.st_ino, status.st_ctime_ns))
    return ascii((request.head, request.withheld, request.hidden_here, stamps))
