"""Taking new commits, branches and tags out of a scratch .git, and keeping them with the run.

Git only ever runs on the user's own folders and on those that we have made ourselves.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from sandboxrun.errors import HostError
from sandboxrun.fs import stored
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git import refs
from sandboxrun.git.lfs import keep_objects
from sandboxrun.git.scratch import GitBaseline
from sandboxrun.judge.changes import NewCommit
from sandboxrun.judge.findings import Finding
from sandboxrun.repo.git import Checkout, Git, as_lines, read_or_empty, write_files
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository

_OBJECT = r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx))"
_RECORD = "harvest.json"
_MAX_TAGS = 20


class Commit(Struct, frozen=True):
    id: str
    parents: tuple[str, ...]
    subject: str
    tip: str  # the first of the tips that leads to it


class KeptCommits(Struct, frozen=True):
    path: str  # the checkout's path in the repository
    folder: str  # the repository of ours that holds the commits, within the run's folder
    head: str | None  # the user's HEAD when the run started
    stand_in: str | None  # the one commit that the command saw instead, if the history was cut
    hidden: tuple[str, ...]  # the paths that were left out of that commit
    tips: dict[str, str]  # commit ids, by a label that is valid in a branch name
    commits: tuple[Commit, ...]  # parents first
    descends: bool  # whether the last HEAD descends from the first
    tags: dict[str, tuple[str, str]] = {}  # the commit and the message of each new tag
    withheld: frozenset[str] = frozenset()  # the secret blobs, which the command could name but not read
    refs: dict[str, tuple[str | None, str]] = {}  # the first and the last id of each branch and tag that changed
    targets: dict[str, str] = {}  # the commit of each of them
    heads: tuple[str, str] = ("", "")  # the first and the last HEAD, each a branch's full name or a commit's id
    last: str | None = None  # the commit on which HEAD ended
    deleted: tuple[str, ...] = ()  # the branches and tags that the command deleted

    @property
    def followed(self) -> list[Commit]:
        """The commits that a branch, a tag or HEAD leads to."""
        return self.leading_to([*self.targets.values(), self.last or ""])

    def leading_to(self, tips: Iterable[str]) -> list[Commit]:
        """Return these new commits and their new ancestors, parents first."""
        wanted = set(tips)
        for commit in reversed(self.commits):
            wanted.update(commit.parents if commit.id in wanted else ())
        return [commit for commit in self.commits if commit.id in wanted]

    def parents_of(self, commit: Commit) -> tuple[str, ...]:
        """Return a commit's parents. A root commit, as from amending a cut history, counts as the stand-in's child."""
        return commit.parents or ((self.stand_in,) if self.stand_in else ())

    def tag_notes(self) -> Iterator[str]:
        """Yield a note for each new tag, with the command that makes it on the host."""
        for name, (commit, message) in self.tags.items():
            target = self.head if commit == self.stand_in and self.head else commit
            words = ["git", *(["-C", self.path] if self.path else []), "tag", *(["-m", message] if message else [])]
            when = " once its commit has landed" if any(each.id == commit for each in self.commits) else ""
            yield f"the tag {name} does not land; to make it{when}: {shlex.join([*words, '--', name, target])}"

    def branches(self, run_id: str) -> dict[str, str]:
        """Name a branch for each tip. The first tip, which is HEAD's if that has new commits, gets no suffix."""
        return {
            tip: f"sandboxrun/{run_id}" + (f"-{tip}" if number or tip.startswith("stash") else "")
            for number, tip in enumerate(self.tips)
        }


def extract_commits(
    checkout: Checkout, baseline: GitBaseline, git_dir: Tree, ended: refs.RefFiles, folder: str
) -> KeptCommits:
    """Copy the new commits into a repository in `folder`. If this fails, the command's objects stay there, unread."""
    remove(folder)
    unchecked = _link_objects(checkout, baseline, git_dir, f"{folder}/unchecked")
    git = _own_repository(checkout, folder, checkout.stores[:1])
    before, found = refs.tips(baseline.refs), refs.tips(ended)
    known = set(before.values())
    old = [f"^{id_}" for id_ in _peel(unchecked, sorted(known)).values()]
    peeled = _peel(unchecked, sorted(set(found.values()) - known))
    tips = {name: peeled[id_] for name, id_ in sorted(found.items(), key=_rank) if id_ in peeled}
    changed = {ref: id_ for ref, id_ in found.items() if refs.is_branch_or_tag(ref) and before.get(ref) != id_}
    targets = _peel(unchecked, [*changed.values(), *filter(None, [found.get("HEAD")])])
    changed = {
        ref: id_ if ref.startswith("refs/tags/") else targets[id_] for ref, id_ in changed.items() if id_ in targets
    }
    span = [*tips.values(), *changed.values(), *old]
    new = unchecked.lines("rev-list", "--objects", "--no-object-names", "--stdin", given=span)
    if ids := [*new, *baseline.view.own]:
        pack = unchecked.git("pack-objects", "--quiet", "--stdout", stdin=as_lines(ids))
        git.git("index-pack", "--stdin", "--strict", stdin=pack)  # verifies every id, and refuses paths such as .git
        keep_objects(git, new, git_dir)
    named, commits = _list_new(git, tips, old, refs.current_branch(ended))
    first, last = baseline.base, targets.get(found.get("HEAD", ""))
    descends = not first or not last or last == first or git.descends(last, first)
    tags = _new_tags(unchecked, before, found)
    remove(unchecked.git_dir)
    make_durable(folder)
    kept = KeptCommits(
        path=baseline.path,
        folder=os.path.basename(folder),
        head=baseline.head,
        stand_in=baseline.view.stand_in,
        hidden=baseline.view.hidden,
        tips=named,
        commits=tuple(commits),
        descends=descends,
        tags=tags,
        withheld=frozenset(baseline.view.withheld),
        refs={ref: (before.get(ref), id_) for ref, id_ in sorted(changed.items())},
        targets={ref: targets.get(id_, id_) for ref, id_ in changed.items()},
        heads=(refs.head_of(baseline.refs), refs.current_branch(ended) or last or ""),
        last=last,
        deleted=tuple(sorted(filter(refs.is_branch_or_tag, before.keys() - found.keys()))),
    )
    if commits or changed or kept.deleted or kept.heads[0] != kept.heads[1]:
        stored.save(f"{folder}/{_RECORD}", kept)
    return kept


def list_commits(run: RunFolder, *, landed: bool = False) -> tuple[NewCommit, ...]:
    """Describe the run's commits for a report."""
    return tuple(
        NewCommit(c.id, c.subject, c.tip, kept.path, kept.branches(run.id)[c.tip] if landed else None)
        for kept in load_commits(run)
        for c in kept.commits
    )


def open_commits(repository: Repository, run: RunFolder) -> Iterator[tuple[KeptCommits, Checkout, Git]]:
    """Yield the commits of each checkout, with that checkout and with our own repository that holds them."""
    checkouts = {checkout.path: checkout for checkout in repository.checkouts}
    for kept in load_commits(run):
        if (checkout := checkouts.get(kept.path)) is None:
            place = os.path.join(repository.path, kept.path)
            raise HostError(f"{place} is no longer a git repository", "restore it, or apply without --commits")
        yield kept, checkout, _own_repository(checkout, f"{run.commits}/{kept.folder}", checkout.stores[:1])


def index_pack(checkout: Checkout, pack: str, folder: str) -> Git:
    """Check and index a pack against the user's objects. Return a repository in `folder` that has both."""
    git = _own_repository(checkout, folder, [checkout.stores[0], pack.rsplit("/", 2)[0]])
    git.git("index-pack", "--strict", pack)
    return git


def not_descending(checkout: str) -> Finding:
    message = f"ends{checkout and f' in {checkout}'} on a commit that does not descend from the one it started on"
    return Finding("builtin.history", "hold", message)


def make_durable(folder: str) -> None:
    """Sync a folder in the run's `commits`, because it holds the only copy once the workspace is gone."""
    commits, name = os.path.split(folder)
    run, top = os.path.split(commits)
    with Tree(run) as tree, Barrier() as barrier:
        for path in refs.plain_files(tree, f"{top}/{name}"):
            barrier.file(tree, path)
            for parent in ("", *ancestors(path)):
                barrier.folder(tree, parent)


def _own_repository(checkout: Checkout, folder: str, stores: list[str]) -> Git:
    """Make a repository that uses `stores` as alternates, and reads neither the user's nor the system's settings."""
    config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {checkout.object_format}\n"
    files = {"HEAD": b"ref: refs/heads/none\n", "config": config.encode(), "objects/info/alternates": as_lines(stores)}
    write_files(folder, files)
    os.makedirs(f"{folder}/refs", exist_ok=True)
    if shallow := read_or_empty(f"{checkout.common_dir}/shallow"):
        write_files(folder, {"shallow": shallow})
    return Git(checkout.program, folder, folder, {"GIT_CONFIG_NOSYSTEM": "1"}, checkout.object_format)


def load_commits(run: RunFolder) -> list[KeptCommits]:
    names = filter(str.isdigit, names_in(run.commits))  # the other folders hold what the command wrote
    files = (f"{run.commits}/{name}/{_RECORD}" for name in sorted(names))
    return [stored.load(file, KeptCommits) for file in files if os.path.exists(file)]


def _link_objects(checkout: Checkout, baseline: GitBaseline, git_dir: Tree, folder: str) -> Git:
    """Make a repository with the objects that the command saw and wrote, and with nothing else of its .git."""
    stores = [os.path.dirname(baseline.packs), *{index.rsplit("/", 2)[0] for index in baseline.view.shared}]
    git = _own_repository(checkout, folder, stores)
    with Tree(folder) as target:
        for path in refs.plain_files(git_dir, "objects"):
            if re.fullmatch(_OBJECT, path):
                (source, name), (parent, _) = git_dir.at(path), target.at(path, create=True)
                os.link(name, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
    return git


def _list_new(
    git: Git, tips: Mapping[str, str], old: list[str], branch: str | None
) -> tuple[dict[str, str], list[Commit]]:
    """Return the tips that bring new commits, by their labels, and those commits. `branch` is the one at HEAD."""
    named, commits = dict[str, str](), list[Commit]()
    for name, tip in tips.items():
        label = _label((branch or "detached") if name == "HEAD" else name, named)
        if listed := _list_span(git, [tip, *old, *(f"^{id_}" for id_ in named.values())], label):
            named[label] = tip
            commits += listed
    return named, commits


def _peel(git: Git, ids: list[str]) -> dict[str, str]:
    """Map each id to the commit that it names, leaving out the ids that name none."""
    answers = git.lines("cat-file", "--batch-check=%(objectname)", given=(f"{id_}^{{commit}}" for id_ in ids))
    return {id_: answer for id_, answer in zip(ids, answers, strict=True) if " " not in answer}


def _new_tags(git: Git, before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    new = {ref: id_ for ref, id_ in after.items() if ref.startswith("refs/tags/") and before.get(ref) != id_}
    commits, tags = _peel(git, list(new.values())) if new else {}, {}
    for ref, id_ in sorted(new.items())[:_MAX_TAGS]:
        if commit := commits.get(id_):
            text = b"" if commit == id_ else git.contents([id_])[0] or b""
            tags[ref.removeprefix("refs/tags/")] = commit, os.fsdecode(text.partition(b"\n\n")[2].strip()[:200])
    return tags


def _rank(tip: tuple[str, str]) -> tuple[bool, bool, bool, str]:
    name = tip[0]
    return name != "HEAD", not name.startswith("refs/heads/"), "stash" in name, name


def _label(name: str, taken: dict[str, str]) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]+", "-", re.sub("^refs/(heads/)?", "", name))[:60]
    while label in taken:
        label += "_"
    return label


def _list_span(git: Git, span: list[str], tip: str) -> list[Commit]:
    lines = git.lines("rev-list", "--topo-order", "--reverse", "--format=%P%x09%s", "--stdin", given=span)
    commits = []
    for header, line in zip(lines[::2], lines[1::2], strict=True):
        parents, _, subject = line.partition("\t")
        commits.append(Commit(header.split()[1], tuple(parents.split()), subject[:200], tip))
    return commits
