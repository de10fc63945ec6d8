"""Putting a run's commits on branches of the user's repository. Their HEAD, index and files are not touched."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from sandboxrun.fs.tree import remove
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.git.edits import Edit, between
from sandboxrun.workspace.git.harvest import Commit, Harvest
from sandboxrun.workspace.git.host import Checkout, Git, as_lines


def edits_of(git: Git, harvest: Harvest, commit: Commit) -> list[Edit]:
    return between(git, next(iter(_parents(harvest, commit)), None), commit.id)


def _parents(harvest: Harvest, commit: Commit) -> tuple[str, ...]:
    """Amending the one commit of a cut history makes a root, which must not cut the user's too."""
    return commit.parents or ((harvest.stand_in,) if harvest.stand_in else ())


def replay(git: Git, checkout: Checkout, harvest: Harvest, branches: Mapping[str, str]) -> None:
    """`branches` has a name for each tip. One that exists already stays as it is."""
    wanted = {f"refs/heads/{branches[name]}": tip for name, tip in harvest.tips.items()}
    wanted = {ref: tip for ref, tip in wanted.items() if not checkout.resolve(ref)}
    if not wanted:
        return
    edits = {commit.id: edits_of(git, harvest, commit) for commit in harvest.commits}
    onto = _onto(checkout, harvest, {edit.path for some in edits.values() for edit in some})
    moved = {harvest.stand_in or harvest.head: onto} if harvest.head and onto else {}
    for commit in harvest.commits:
        parents = tuple(moved.get(parent, parent) for parent in _parents(harvest, commit))
        is_same = parents == commit.parents
        moved[commit.id] = commit.id if is_same else _rewrite(git, commit.id, parents, edits[commit.id])
    span = as_lines(moved[tip] for tip in wanted.values())
    checkout.git(
        "unpack-objects",
        "-q",
        stdin=git.git(
            "pack-objects", "-q", "--revs", "--local", "--stdout", stdin=span + as_lines(_bounds(harvest, onto))
        ),
    )
    checkout.lines("update-ref", "--stdin", given=(f"create {ref} {moved[tip]}" for ref, tip in wanted.items()))
    if os.geteuid() == 0:
        _hand_back(checkout.common_dir)


def _hand_back(git_dir: str) -> None:
    """What root's git made in another user's repository becomes theirs, or their next commit could fail."""
    owner = os.stat(git_dir)
    for place in ("objects", "refs", "logs", "reftable") if owner.st_uid else ():
        with suppress(FileNotFoundError):
            for _, _, files, folder in os.fwalk(f"{git_dir}/{place}"):
                for name in (".", *files):
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    if status.st_uid == 0 and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
                        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def _bounds(harvest: Harvest, onto: str | None) -> list[str]:
    """Commits that the user has already."""
    parents = {parent for commit in harvest.commits for parent in commit.parents}
    return [
        f"^{id_}" for id_ in (parents | {onto}) - {commit.id for commit in harvest.commits} - {harvest.stand_in} if id_
    ]


def _onto(checkout: Checkout, harvest: Harvest, paths: set[str]) -> str | None:
    """The user's HEAD; but the commit that the run began on, if they have since left it or changed the same paths."""
    now, then = checkout.resolve("HEAD"), harvest.head
    if not now or not then or now == then or not checkout.descends(now, then):
        return then
    theirs = {edit.path for edit in between(checkout, then, now)}
    clashes = any(
        not b.isdisjoint((path, *ancestors(path))) for a, b in ((paths, theirs), (theirs, paths)) for path in a
    )
    return then if clashes else now


def _rewrite(git: Git, commit: str, parents: tuple[str, ...], edits: list[Edit]) -> str:
    index = f"{git.git_dir}/index"
    remove(index)
    remove(f"{index}.lock")
    git.git("read-tree", parents[0])
    entries = (f"{edit.mode} {edit.id}\t{edit.path}" for edit in sorted(edits, key=lambda edit: edit.mode))
    git.git("update-index", "-z", "--index-info", stdin=as_lines(entries, "\0"))
    links = as_lines([f"tree {git.lines('write-tree', '--missing-ok')[0]}", *(f"parent {id_}" for id_ in parents)])
    header, _, message = git.git("cat-file", "commit", commit).partition(b"\n\n")
    people = b"".join(re.findall(rb"(?m)^(?:author|committer|encoding) .*\n", header + b"\n"))
    text = links + people + b"\n" + message
    return git.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text).decode().strip()
