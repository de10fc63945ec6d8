"""The command's scratch .git. It copies a few files of the user's, and mounts the visible objects read-only."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs import stored
from sandboxrun.fs.paths import ancestors, is_within, join, relative_to, relocated
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git import refs
from sandboxrun.git.cache import hiding_patterns, open_view
from sandboxrun.git.lfs import shareable_objects
from sandboxrun.git.refs import RefFiles
from sandboxrun.git.settings import config_text, rule_files
from sandboxrun.git.view import HistoryRequest, HistoryView, copy_index, with_replacements
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind
from sandboxrun.repo.git import Checkout, GitError, as_lines, read_or_empty, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.survey import Survey

ORIGIN = "info/origin"  # holds the path of the checkout, to identify a nested scratch .git after a move
_RETRIES = 20


class GitBaseline(Struct, frozen=True):
    """The state of one scratch .git before the command started."""

    path: str  # the checkout's path in the repository
    head: str | None  # the user's HEAD
    refs: RefFiles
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
            baselines.append(_make_with_retries(repository, run, checkout, packs, mounts, moves))
    with Tree(run.files) as tree:
        parents = {folder for baseline in baselines for folder in ancestors(join(baseline.path, ".git"))}
        copy_folder_modes(repository.survey, tree, parents)
    stored.save(run.git_baselines, baselines, sync=False)
    return mounts, [_why_cut(baseline) for baseline in baselines if baseline.view.is_cut]


def load_git_baselines(run: RunFolder) -> list[GitBaseline]:
    """Load what `make_scratch_gits` stored. The run's folder may have moved since."""
    baselines = stored.load(run.git_baselines, list[GitBaseline])
    return [replace(each, packs=f"{run.top}/scratch" + each.packs.rpartition("/scratch")[2]) for each in baselines]


def _is_hidden(survey: Survey, checkout: Checkout) -> bool:
    return survey.is_hidden(join(checkout.path, ".git")) or _lies_hidden(survey, checkout.common_dir)


def _lies_hidden(survey: Survey, place: str) -> bool:
    return is_within(place, survey.repo) and survey.is_hidden(place[len(survey.repo) + 1 :])


def _make_with_retries(
    repository: Repository, run: RunFolder, checkout: Checkout, packs: str, mounts: list[Bind], moves: Mapping[str, str]
) -> GitBaseline:
    """Start again when an object vanishes meanwhile, as it does while `git gc` runs on the host."""
    for _ in range(_RETRIES):
        with log.best_effort("prepare git", FileNotFoundError, GitError):
            return _make(repository, run, checkout, packs, mounts, moves)
        remove(os.path.join(run.files, checkout.path, ".git"))
        remove(os.path.dirname(packs))
    return _make(repository, run, checkout, packs, mounts, moves)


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
    view = open_view(history_request(repository, run, checkout, head, index), packs)
    files = {"info/sparse-checkout": read_or_empty(f"{checkout.git_dir}/info/sparse-checkout")}
    if view.is_cut:
        branch = refs.current_branch(references)
        references = {"HEAD": references["HEAD"]}
        if head:
            references[branch or "HEAD"] = f"{view.stand_in}\n"
    else:
        references = with_replacements(references, view.withheld)
        files["shallow"] = read_or_empty(f"{checkout.common_dir}/shallow")
        for name in os.listdir(checkout.git_dir):
            if name.startswith("sharedindex.") or name == "MERGE_HEAD":
                files[name] = read_or_empty(f"{checkout.git_dir}/{name}")
    top = f"{RUNTIME_FOLDER}/git/{len(mounts)}"
    stores = [f"{top}/objects", f"{top}/host"] if view.shared else [f"{top}/objects"]
    hidden = (relative_to(path, checkout.path) for path in repository.survey.secrets if is_within(path, checkout.path))
    lfs_objects = (
        None if view.is_cut or view.withholds_lfs else shareable_objects(checkout, _files_at(checkout.root, hidden))
    )
    files |= {name: os.fsencode(text) for name, text in references.items()}
    files |= rule_files(checkout, repository.caller.environ)
    files["config"] = config_text(checkout, repository.caller.environ)
    files[ORIGIN] = os.fsencode(checkout.path)
    files["objects/info/alternates"] = as_lines(relocated(store, moves) for store in stores)
    write_files(scratch, {name: content for name, content in files.items() if content})
    os.utime(f"{scratch}/config", (0, 0))  # its atime then shows whether git was used at all
    mounts.append(Bind(packs, f"{top}/objects/pack"))
    # Packs are mounted one by one, because a pack that the host writes during the run has not been searched.
    shared = (idx.removesuffix(".idx") + ending for idx in view.shared for ending in (".idx", ".pack"))
    mounts += [Bind(file, f"{top}/host/pack/{os.path.basename(file)}") for file in shared]
    mounts += [Bind(lfs_objects, f"{top}/lfs/objects")] if lfs_objects else []  # LFS looks beside each alternate
    return GitBaseline(checkout.path, head, references, view, packs)


def _files_at(root: str, tops: Iterable[str]) -> Iterator[str]:
    with Tree(root) as tree:
        yield from (path for top in tops for path, _ in files_below(tree, top))


def history_request(
    repository: Repository, run: RunFolder, checkout: Checkout, head: str | None, index: str
) -> HistoryRequest:
    survey, rules = repository.survey, repository.rules
    sharing = [other for other in repository.checkouts if other.stores[0] in checkout.stores]
    is_withheld = any(_is_hidden(survey, c) for c in sharing) or any(_lies_hidden(survey, s) for s in checkout.stores)
    withheld = "it shares its objects with a hidden repository" if is_withheld else ""
    # Each set of rules has its own cache, so that switching between policies stays fast.
    folder = f"{run.repo_folder}/git/{zlib.crc32(ascii((checkout.path, hiding_patterns(rules))).encode()):08x}"
    places = sorted(other.path for other in sharing)
    return HistoryRequest(checkout, rules, survey, head, index, places, withheld, folder)


def _why_cut(baseline: GitBaseline) -> str:
    return f"git showed a one-commit history{baseline.path and f' in {baseline.path}'}: {baseline.view.cause}"
