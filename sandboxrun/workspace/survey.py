"""The repository at the start of a run: what it holds, and what of that the command must not see."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from sandboxrun.errors import HostError
from sandboxrun.fs.paths import ancestors, join
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.secrets.files import holds_secret, is_judged_by_content
from sandboxrun.workspace.listing import Folder, ListingFiles, list_repository, split

_SNIFFED_BYTES = 1 << 20


class Survey(Struct):
    repo: str
    started: int  # see fs.clock
    folders: dict[str, Folder] = {}  # the nearest to the top first
    fresh: dict[str, Folder] = {}  # see Listing
    hidden: set[str] = set()
    secrets: list[str] = []  # those of `hidden` that are so for their name, content or the policy
    outside: list[str] = []  # host paths that a hidden link leads to
    checkouts: list[str] = []  # folders with a .git, hidden or not
    virtualenvs: set[str] = set()
    host_runs: set[str] = set()
    foreign: str | None = None

    @property
    def top_mode(self) -> int:
        """For the top of a workspace."""
        return self.folders[""][2] & 0o777 | 0o700

    @property
    def private(self) -> set[str]:
        """What the command must neither see as it is nor change."""
        return self.hidden | {join(checkout, ".git") for checkout in self.checkouts}

    def names(self, folder: str) -> list[str]:
        return split(self.folders[folder][3]) if folder in self.folders else []

    def is_hidden(self, path: str) -> bool:
        return path in self.hidden or any(folder in self.hidden for folder in ancestors(path))


def take_survey(repo: str, rules: Rules, files: ListingFiles, started: int) -> Survey:
    survey = Survey(repo, started)
    with Tree(repo) as tree:
        listing = list_repository(repo, rules, files, started, lambda path: _look_closer(survey, tree, rules, path))
        if "" not in listing.folders:
            raise HostError(f"cannot list {repo}", "check its permissions")
        survey.folders, survey.fresh, survey.foreign = listing.folders, listing.fresh, listing.foreign
        survey.hidden.update(listing.closed)
        _hide_other_names(survey, tree)
    return survey


def _look_closer(survey: Survey, tree: Tree, rules: Rules, path: str) -> bool:
    """Note what a notable path is. Returns whether it is a folder to list."""
    status = tree.stat(path)
    if status is None:
        return False
    folder, _, name = path.rpartition("/")
    is_dir, is_link, is_file = (test(status.st_mode) for test in (stat.S_ISDIR, stat.S_ISLNK, stat.S_ISREG))
    if name == ".git":
        survey.checkouts.append(folder)
    if builtin.is_too_deep(path) or not (is_dir or is_link or is_file) or (builtin.is_git(name) and name != ".git"):
        survey.hidden.add(path)
    elif is_secret(tree, rules, path, is_file):
        survey.hidden.add(path)
        survey.secrets.append(path)
    elif name == builtin.VIRTUALENV_MARK and folder:
        survey.virtualenvs.add(folder)
    elif is_link and name != ".git" and (target := _link_target(survey, path)) and not os.path.isabs(target):
        survey.host_runs.add(f"{target}/workflows" if name.lower() in builtin.HELD_PARENTS else target)
    return is_dir and path not in survey.hidden and name != ".git"


def is_secret(tree: Tree, rules: Rules, path: str, is_file: bool) -> bool:
    """Tell whether the path is hidden for its name, for its content, or by the policy."""
    if rule := rules.hides(path, not is_file):
        is_virtualenv = not is_file and os.path.isfile(f"{tree.root}/{path}/{builtin.VIRTUALENV_MARK}")
        return rule.key == "hide" or not is_virtualenv
    if not is_file or not is_judged_by_content(path) or rules.is_revealed(path):
        return False
    with suppress(PermissionError):
        return holds_secret(tree.read(path, _SNIFFED_BYTES) or b"")
    return True


def _link_target(survey: Survey, path: str) -> str:
    """Relative when it is inside the repository, else absolute."""
    target = os.path.realpath(f"{survey.repo}/{path}")
    return "" if target == survey.repo else target.removeprefix(survey.repo + "/")


def _hide_other_names(survey: Survey, tree: Tree) -> None:
    """A secret is as secret under another name: a hidden link's target, or a hard link."""
    inodes = set()
    pending = [path for path in survey.secrets if not path.endswith(".git") and "node_modules/" not in path]
    for secret in pending:
        for path, status in files_below(tree, secret):
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                inodes.add(status.st_ino)
            elif stat.S_ISLNK(status.st_mode) and (target := _link_target(survey, path)):
                if os.path.isabs(target):
                    survey.outside.append(target)
                elif not survey.is_hidden(target) and (path == secret or target not in survey.folders):
                    survey.hidden.add(target)
                    survey.secrets.append(target)
                    pending.append(target)
    for folder in survey.folders if inodes else ():
        with suppress(FileNotFoundError), os.scandir(tree.folder(folder)) as entries:
            survey.hidden.update(join(folder, entry.name) for entry in entries if entry.inode() in inodes)


def files_below(tree: Tree, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """All but folders, as far as they can be read."""
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(PermissionError):
            status = None if builtin.is_too_deep(path) else tree.stat(path)
            if status and stat.S_ISDIR(status.st_mode):
                pending += [f"{path}/{name}" for name in tree.names(path) if name != ".git"]
            elif status:
                yield path, status
