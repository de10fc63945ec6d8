"""References, read as plain files: that starts no process, and is safe on a folder that a run has written."""

import os
import re
import stat
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.builtin import is_too_deep
from sandboxrun.judge.changes import NewCommit
from sandboxrun.repo.edits import Edit
from sandboxrun.repo.git import Checkout, as_lines, read_or_empty

type RefFiles = dict[str, str]  # the content of each file, by its path in a git folder
STASHES = "logs/refs/stash"
_ID = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_BAD_NAME = r"[ ~^:?*[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[./]$|^refs/\w+/(HEAD|@)$|[^/]{201}"
MAX_REF_BYTES = 1 << 28
OPERATIONS = {
    "MERGE_HEAD": "a merge",
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "sequencer": "a cherry-pick",
    "BISECT_START": "a bisection",
}


class RefUpdate(Struct, frozen=True):
    """A change of one reference. HEAD's values are a branch's full name or a commit's id."""

    checkout: str  # its path in the repository
    ref: str
    old: str | None
    new: str | None


class GitUpdate(Struct, frozen=True):
    """All that a landing changes in one checkout's git folder."""

    checkout: str
    refs: tuple[RefUpdate, ...]  # HEAD is among them if the index depends on it, even if it stays on its branch
    index: tuple[Edit, ...] = ()
    commits: dict[str, str] = {}  # the branch or tag on which each of the run's commits lands

    def reversed(self) -> GitUpdate:
        refs = tuple(replace(each, old=each.new, new=each.old) for each in self.refs)
        return GitUpdate(self.checkout, refs, tuple(edit.reversed() for edit in self.index))


def host_refs(checkout: Checkout) -> RefFiles:
    if not checkout.has_ref_files:
        branch = os.fsdecode(checkout.git("symbolic-ref", "-q", "HEAD", codes=(0, 1)))
        packed = as_lines(checkout.lines("for-each-ref", "--format=%(objectname) %(refname)"))
        head = f"ref: {branch}" if branch else f"{checkout.resolve('HEAD')}\n"
        return {"HEAD": head, "packed-refs": os.fsdecode(packed)}
    common = checkout.common_dir
    names = [f"{folder[len(common) + 1 :]}/{name}" for folder, _, names in os.walk(f"{common}/refs") for name in names]
    names += ["packed-refs", STASHES]
    files = {name: read_or_empty(f"{common}/{name}") for name in names if not name.endswith(".lock")}
    files["HEAD"] = read_or_empty(f"{checkout.git_dir}/HEAD")
    return {name: os.fsdecode(content) for name, content in files.items() if content}


def written_refs(git_dir: Tree) -> RefFiles:
    """Read the references that the command left, with HEAD's reflog and the HEAD of each worktree that it added."""
    names = plain_files(git_dir, "HEAD", "packed-refs", "refs")
    names += (name for name in plain_files(git_dir, "logs", "worktrees") if name == STASHES or name.endswith("/HEAD"))
    return {name: os.fsdecode(git_dir.read(name, MAX_REF_BYTES) or b"") for name in names}


def plain_files(tree: Tree, *tops: str) -> list[str]:
    """List the regular files at or below the paths, and make them readable."""
    found, pending = [], list(tops)
    for path in pending:
        status = None if is_too_deep(path) else tree.stat(path)
        mode = status.st_mode if status else 0
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            needed = 0o700 if stat.S_ISDIR(mode) else 0o400
            if mode & needed != needed:
                parent, name = tree.at(path)
                os.chmod(name, needed, dir_fd=parent)
            if stat.S_ISDIR(mode):
                pending += [f"{path}/{name}" for name in tree.names(path)]
            else:
                found.append(path)
    return found


def current_branch(files: RefFiles) -> str | None:
    head = files.get("HEAD", "")
    return head.removeprefix("ref:").strip() if head.startswith("ref:") else None


def tips(files: RefFiles) -> dict[str, str]:
    """Return the object ids of HEAD, each reference, each stash, and each detached HEAD that was left behind."""
    found = {name: id_ for id_, name in re.findall(f"(?m)^({_ID}) (refs/.+)$", files.get("packed-refs", ""))}
    found |= {name: text.strip() for name, text in files.items() if re.fullmatch(_ID, text.strip())}
    if (branch := current_branch(files)) in found:
        found["HEAD"] = found[str(branch)]
    stashes = re.findall(f"(?m)^{_ID} ({_ID}) ", files[STASHES]) if STASHES in files else []
    logs = "\n".join(text for name, text in files.items() if name.endswith("logs/HEAD"))
    left = re.findall(f"(?m)^({_ID}) .*\tcheckout: moving from {_ID} to ", logs) if logs else []
    found |= {f"stash-{number}": id_ for number, id_ in enumerate(reversed(stashes)) if number}
    return found | {f"detached-{id_[:7]}": id_ for id_ in left}


def differ(one: RefFiles, other: RefFiles) -> bool:
    return one != other and (head_of(one), tips(one)) != (head_of(other), tips(other))


def head_of(files: RefFiles) -> str:
    """Return the branch that HEAD names, or else its commit."""
    return current_branch(files) or files.get("HEAD", "").strip()


def is_branch_or_tag(ref: str) -> bool:
    """Tell whether `git branch` or `git tag` would accept this full name."""
    return bool(re.fullmatch(r"refs/(heads|tags)/[^-].*", ref)) and ref.isprintable() and not re.search(_BAD_NAME, ref)


def short_name(ref: str) -> str:
    return re.sub("^refs/(heads|tags)/", "", ref)


def moved_refs(updates: Iterable[GitUpdate]) -> tuple[RefUpdate, ...]:
    return tuple(each for update in updates for each in update.refs if each.old != each.new)


def with_branches(commits: Iterable[NewCommit], updates: Iterable[GitUpdate]) -> tuple[NewCommit, ...]:
    """Say of each commit where these updates have landed it."""
    branches = {(update.checkout, id_): name for update in updates for id_, name in update.commits.items()}
    return tuple(replace(c, branch=branches.get((c.checkout, c.id), c.branch)) for c in commits)
