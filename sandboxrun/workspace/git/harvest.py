"""Taking the new commits out of a scratch .git. Git is only ever run on folders that we have made ourselves."""

import os
import re

from msgspec import Struct

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.git import refs
from sandboxrun.workspace.git.host import Checkout, Git, as_lines, read_file, write_files
from sandboxrun.workspace.git.scratch import Outset

_OBJECT = r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx))"


class Commit(Struct, frozen=True):
    id: str
    parents: tuple[str, ...]
    subject: str
    tip: str  # the first of the tips that leads to it


class Harvest(Struct, frozen=True):
    path: str  # of the checkout
    folder: str  # the repository of ours that holds the commits, within the run's folder
    head: str | None  # the user's, at the start
    stand_in: str | None  # what the command saw in its place
    hidden: tuple[str, ...]  # what that lacks
    tips: dict[str, str]  # by a name that is fit for a branch
    commits: tuple[Commit, ...]  # parents first
    descends: bool  # the last HEAD, from the first


def own_repository(checkout: Checkout, folder: str, stores: list[str]) -> Git:
    """One that borrows objects, and obeys nobody's settings."""
    config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {checkout.object_format}\n"
    files = {"HEAD": b"ref: refs/heads/none\n", "config": config.encode(), "objects/info/alternates": as_lines(stores)}
    write_files(folder, files)
    os.makedirs(f"{folder}/refs", exist_ok=True)
    if shallow := read_file(f"{checkout.common_dir}/shallow"):
        write_files(folder, {"shallow": shallow})
    return Git(checkout.program, folder, folder, {"GIT_CONFIG_NOSYSTEM": "1"})


def harvest(checkout: Checkout, outset: Outset, git_dir: Tree, ended: refs.RefFiles, folder: str) -> Harvest:
    """Where this fails, the command's objects stay in `folder`, unread."""
    remove(folder)
    stores = [os.path.dirname(outset.packs), *{index.rsplit("/", 2)[0] for index in outset.view.shared}]
    unchecked = own_repository(checkout, f"{folder}/unchecked", stores)
    with Tree(unchecked.git_dir) as target:
        for path in refs.plain_files(git_dir, "objects"):
            if re.fullmatch(_OBJECT, path):
                (source, name), (parent, _) = git_dir.at(path), target.at(path, create=True)
                os.link(name, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
    known, found = set(refs.tips(outset.refs).values()), refs.tips(ended)
    old = [f"^{id_}" for id_ in _commits(unchecked, sorted(known)).values()]
    peeled = _commits(unchecked, sorted(set(found.values()) - known))
    tips = {name: peeled[id_] for name, id_ in sorted(found.items(), key=_rank) if id_ in peeled}
    git = own_repository(checkout, folder, checkout.stores[:1])
    new = unchecked.lines("rev-list", "--objects", "--no-object-names", "--stdin", given=[*tips.values(), *old])
    if ids := [*new, *outset.view.own]:
        pack = unchecked.git("pack-objects", "--quiet", "--stdout", stdin=as_lines(ids))
        git.git("index-pack", "--stdin", "--strict", stdin=pack)  # trusts no id, and takes no path such as .git
    commits: list[Commit] = []
    named: dict[str, str] = {}
    for name, tip in tips.items():
        label = _label(refs.current_branch(ended) or "detached" if name == "HEAD" else name, named)
        if listed := _listed(git, [tip, *old, *(f"^{id_}" for id_ in named.values())], label):
            named[label] = tip
            commits += listed
    last = found.get("HEAD")
    descends = not (last and outset.base) or last == outset.base or git.descends(str(last), str(outset.base))
    remove(unchecked.git_dir)
    make_durable(folder)
    view, name = outset.view, os.path.basename(folder)
    return Harvest(outset.path, name, outset.head, view.stand_in, view.hidden, named, tuple(commits), descends)


def make_durable(folder: str) -> None:
    """For a folder in the run's `commits`, which holds the only copy once the workspace is gone."""
    commits, name = os.path.split(folder)
    run, top = os.path.split(commits)
    with Tree(run) as tree, Barrier() as barrier:
        for path in refs.plain_files(tree, f"{top}/{name}"):
            barrier.file(tree, path)
            for parent in ("", *ancestors(path)):
                barrier.folder(tree, parent)


def _commits(git: Git, ids: list[str]) -> dict[str, str]:
    """The commit that each id stands for, if any."""
    answers = git.lines("cat-file", "--batch-check=%(objectname)", given=(f"{id_}^{{commit}}" for id_ in ids))
    return {id_: answer for id_, answer in zip(ids, answers, strict=True) if " " not in answer}


def _rank(tip: tuple[str, str]) -> tuple[bool, bool, bool, str]:
    name = tip[0]
    return name != "HEAD", not name.startswith("refs/heads/"), "stash" in name, name


def _label(name: str, taken: dict[str, str]) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", re.sub("^refs/(heads/)?", "", name))[:60]
    while label in taken:
        label += "_"
    return label


def _listed(git: Git, span: list[str], tip: str) -> list[Commit]:
    lines = git.lines("rev-list", "--topo-order", "--reverse", "--format=%P%x09%s", "--stdin", given=span)
    rows = ((header.split()[1], *line.partition("\t")) for header, line in zip(lines[::2], lines[1::2], strict=True))
    return [Commit(id_, tuple(parents.split()), subject[:200], tip) for id_, parents, _, subject in rows]
