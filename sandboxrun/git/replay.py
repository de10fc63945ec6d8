"""Copying a run's commits into the user's repository, and putting them on branches of their own."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import remove
from sandboxrun.git.commits import Commit, KeptCommits
from sandboxrun.git.filters import encode_edits
from sandboxrun.git.lfs import publish_objects
from sandboxrun.git.objects import ids_in_pack, loose_objects, pack_indexes
from sandboxrun.git.updates import DURABLE, chown_to_owner
from sandboxrun.repo.edits import Edit, between
from sandboxrun.repo.git import Checkout, Git, as_lines
from sandboxrun.repo.index import write_entries


def replay(git: Git, checkout: Checkout, kept: KeptCommits, branches: Mapping[str, str]) -> None:
    """Create the branch that `branches` names for each tip, on top of HEAD. One that exists already stays as it is."""
    wanted = {f"refs/heads/{branch}": kept.tips[name] for name, branch in branches.items()}
    wanted = {ref: tip for ref, tip in wanted.items() if not checkout.resolve(ref)}
    if not wanted:
        return
    ids = landing_ids(git, checkout, kept, kept.leading_to(wanted.values()), rebase=True)
    send_objects(git, checkout, kept, ids, [ids[tip] for tip in wanted.values()])
    checkout.lines("update-ref", "--stdin", given=(f"create {ref} {ids[tip]}" for ref, tip in wanted.items()))
    chown_to_owner(checkout)


def landing_ids(
    git: Git, checkout: Checkout, kept: KeptCommits, commits: Sequence[Commit], *, rebase: bool = False
) -> dict[str, str]:
    """Return the id with which each commit lands. It differs after a rebase, a filter, or a history that was cut."""
    needs_edits = rebase or kept.stand_in or any(key.startswith("filter.") for key, _ in checkout.config)
    edits = {c.id: between(git, next(iter(kept.parents_of(c)), None), c.id) if needs_edits else [] for c in commits}
    encoded = {id_: encode_edits(git, checkout, some) for id_, some in edits.items()}
    onto = (
        _choose_base(checkout, kept, {edit.path for some in edits.values() for edit in some}) if rebase else kept.head
    )
    ids = {kept.stand_in or kept.head: onto} if kept.head and onto else {}
    for commit in commits:
        parents = tuple(ids.get(parent, parent) for parent in kept.parents_of(commit))
        is_same = parents == commit.parents and encoded[commit.id] == edits[commit.id]
        ids[commit.id] = commit.id if is_same else _rewrite(git, commit.id, parents, encoded[commit.id])
    return ids


def pack_of(git: Git, kept: KeptCommits, ids: Mapping[str, str], tips: Iterable[str]) -> bytes:
    """Pack the run's new objects that these tips lead to. `ids` comes from `landing_ids`."""
    new = {commit.id for commit in kept.commits}
    parents = {parent for commit in kept.commits for parent in kept.parents_of(commit)} - new
    known = {ids.get(id_, id_) for id_ in parents}  # the commits that the user has already
    span, store = [*tips, *(f"^{id_}" for id_ in known)], f"{git.git_dir}/objects"
    needed = git.lines("rev-list", "--objects", "--no-object-names", "--missing=allow-any", "--stdin", given=span)
    # Only what the command wrote is packed. A tree may name one of the user's blobs, even a secret one.
    packed = (id_ for index in pack_indexes(f"{store}/pack") for id_ in ids_in_pack(index, git.object_format))
    own = {*loose_objects(store), *packed}
    return git.git("pack-objects", "-q", "--stdout", stdin=as_lines(id_ for id_ in needed if id_ in own))


def send_objects(git: Git, checkout: Checkout, kept: KeptCommits, ids: Mapping[str, str], tips: Iterable[str]) -> None:
    publish_objects(git, checkout)
    checkout.git("unpack-objects", "-q", stdin=pack_of(git, kept, ids, tips), variables=DURABLE)
    chown_to_owner(checkout)


def _choose_base(checkout: Checkout, kept: KeptCommits, paths: set[str]) -> str | None:
    """Return the user's HEAD, or the one that the run began on if they have left it or changed the same paths."""
    now, then = checkout.resolve("HEAD"), kept.head
    if not now or not then or now == then or not checkout.descends(now, then):
        return then
    theirs = {edit.path for edit in between(checkout, then, now)}
    for some, others in ((paths, theirs), (theirs, paths)):
        if any(not others.isdisjoint((path, *ancestors(path))) for path in some):
            return then
    return now


def _rewrite(git: Git, commit: str, parents: tuple[str, ...], edits: list[Edit]) -> str:
    index = f"{git.git_dir}/index"
    remove(index)
    remove(f"{index}.lock")
    git.git("read-tree", parents[0] if parents else "--empty")
    write_entries(git, index, edits)
    tree = git.lines("write-tree", "--missing-ok")[0]
    links = as_lines([f"tree {tree}", *(f"parent {id_}" for id_ in parents)])
    header, _, message = git.git("cat-file", "commit", commit).partition(b"\n\n")
    people = b"".join(re.findall(rb"(?m)^(?:author|committer|encoding) .*\n", header + b"\n"))
    text = links + people + b"\n" + message
    return git.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text).decode().strip()
