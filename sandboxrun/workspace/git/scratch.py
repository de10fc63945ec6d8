"""The command's .git: built from a short list of the user's, with the objects that it may see mounted read-only."""

import os
from collections.abc import Callable, Mapping

from msgspec import Struct

from sandboxrun.fs.mounts import OWN, Bind
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.policy.patterns import ancestors, is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.workspace.git import refs
from sandboxrun.workspace.git.host import Checkout, as_lines, read_file, write_files
from sandboxrun.workspace.git.settings import config_text, rule_files
from sandboxrun.workspace.git.view import Question, View, cache_folder, copy_index, open_view
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.survey import Survey

ORIGIN = "info/origin"  # in a nested scratch .git, the path of its checkout, by which it is known after a move


class Site(Struct, frozen=True):
    survey: Survey
    rules: Rules
    checkouts: list[Checkout]
    environ: Mapping[str, str]
    files: str  # the workspace's
    scratch: str  # the run's
    repo_folder: str
    inside: Callable[[str], str]  # a mount's path as the command must be told it


class Outset(Struct, frozen=True):
    """How one scratch .git began."""

    path: str  # of its checkout
    head: str | None  # the user's
    refs: refs.RefFiles
    view: View
    packs: str  # the folder of our own

    @property
    def base(self) -> str | None:
        return self.view.stand_in or self.head


def make_scratch_gits(site: Site) -> tuple[list[Outset], list[Bind]]:
    outsets: list[Outset] = []
    mounts: list[Bind] = []
    for checkout in site.checkouts:
        if not _is_hidden(site.survey, checkout):
            outsets.append(_make(site, checkout, f"{site.scratch}/objects/{len(outsets)}/pack", mounts))
    with Tree(site.files) as tree:
        copy_folder_modes(site.survey, tree, {folder for o in outsets for folder in ancestors(join(o.path, ".git"))})
    return outsets, mounts


def _is_hidden(survey: Survey, checkout: Checkout) -> bool:
    return survey.is_hidden(join(checkout.path, ".git")) or _lies_hidden(survey, checkout.common_dir)


def _lies_hidden(survey: Survey, place: str) -> bool:
    return is_within(place, survey.repo) and survey.is_hidden(place[len(survey.repo) + 1 :])


def _make(site: Site, checkout: Checkout, packs: str, mounts: list[Bind]) -> Outset:
    scratch = os.path.join(site.files, checkout.path, ".git")
    os.makedirs(f"{scratch}/refs")
    remove(packs)  # of an overlay that was refused
    # These come before the search, which then covers all that they name.
    references = refs.host_refs(checkout)
    copy_index(f"{checkout.git_dir}/index", f"{scratch}/index")
    head = refs.tips(references).get("HEAD")
    view = open_view(_question(site, checkout, head, f"{scratch}/index"), packs)
    files = {"info/sparse-checkout": read_file(f"{checkout.git_dir}/info/sparse-checkout")}
    if view.is_cut:
        branch = refs.current_branch(references)
        references = {"HEAD": references["HEAD"]} | ({branch or "HEAD": f"{view.stand_in}\n"} if head else {})
    else:
        files["shallow"] = read_file(f"{checkout.common_dir}/shallow")
        for name in os.listdir(checkout.git_dir):
            if name.startswith("sharedindex.") or name == "MERGE_HEAD":
                files[name] = read_file(f"{checkout.git_dir}/{name}")
    stores = [f"{OWN}/objects/{len(mounts)}", *([f"{OWN}/objects/{len(mounts)}-host"] if view.shared else [])]
    mounts.append(Bind(packs, f"{stores[0]}/pack"))
    # One by one, since a pack that the host writes during the run has not been searched.
    shared = (index.removesuffix(".idx") + ending for index in view.shared for ending in (".idx", ".pack"))
    mounts += [Bind(file, f"{stores[-1]}/pack/{os.path.basename(file)}") for file in shared]
    files |= {name: os.fsencode(text) for name, text in references.items()} | rule_files(checkout, site.environ)
    files |= {
        "config": config_text(checkout, site.environ),
        ORIGIN: os.fsencode(checkout.path),
        "objects/info/alternates": as_lines(map(site.inside, stores)),
    }
    write_files(scratch, {name: content for name, content in files.items() if content})
    os.utime(f"{scratch}/config", (0, 0))  # so that it shows whether git was used at all
    return Outset(checkout.path, head, references, view, packs)


def _question(site: Site, checkout: Checkout, head: str | None, index: str) -> Question:
    survey = site.survey
    sharing = [other for other in site.checkouts if other.stores[0] in checkout.stores]
    is_withheld = any(_is_hidden(survey, c) for c in sharing) or any(_lies_hidden(survey, s) for s in checkout.stores)
    withheld = "it shares its objects with a hidden repository" if is_withheld else ""
    places, folder = sorted(c.path for c in sharing), cache_folder(site.repo_folder, checkout, site.rules)
    return Question(checkout, site.rules, survey, head, index, places, withheld, folder)
