"""The repository at the start of a run: what it holds, and what of that the command must not see."""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import Struct

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs.paths import ancestors, join
from sandboxrun.fs.tree import FOLDER, Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.secrets.files import holds_secret, is_judged_by_content
from sandboxrun.workspace.listing import (
    Folder,
    cache_key,
    is_foreign,
    load_folders,
    may_lead_to_held,
    read_folder,
    save_folders,
)

_MAX_SCANNED_BYTES = 1 << 20
_REWRITE_RATIO = 100  # reading one folder in this many again is cheaper than rewriting the cache


class Survey(Struct):
    repo: str
    started: int  # see fs.clock
    folders: dict[str, Folder] = {}  # the nearest to the top first
    fresh: dict[str, Folder] = {}  # the folders that differ from the run's stored listing
    hidden: set[str] = set()
    secrets: list[str] = []  # the paths that are hidden for their name or content, or by the policy
    outside: list[str] = []  # host paths that a hidden link leads to
    checkouts: list[str] = []  # folders with a .git, hidden or not
    virtualenvs: set[str] = set()
    host_runs: set[str] = set()
    foreign: str | None = None  # a path of another user or group

    @property
    def top_mode(self) -> int:
        """The mode for the top folder of a workspace."""
        return self.folders[""][2] & 0o777 | 0o700

    @property
    def private(self) -> set[str]:
        """The paths that the command must neither see as they are nor change."""
        return self.hidden | {join(checkout, ".git") for checkout in self.checkouts}

    def names(self, folder: str) -> list[str]:
        names = self.folders[folder][3] if folder in self.folders else ""
        return names.split("/") if names else []

    def correct(self, folder: str, inode: int, missing: Collection[str]) -> None:
        """Record what a copy found in a folder that the host changed after the survey."""
        _, _, mode, _, subfolders, notable = self.folders[folder]
        names = "/".join(name for name in self.names(folder) if name not in missing)
        self.folders[folder] = self.fresh[folder] = (inode, 0, mode, names, subfolders, notable)

    def is_hidden(self, path: str) -> bool:
        return path in self.hidden or any(folder in self.hidden for folder in ancestors(path))


def take_survey(repo: str, rules: Rules, cache: str, listing: str, started: int) -> Survey:
    """Survey the repository. Its runs share `cache`, and `listing` is this run's copy, for a scan after a crash."""
    survey, key = Survey(repo, started), cache_key(rules)
    # The first run has no cache, and a run that surveys again already has its listing.
    with log.best_effort("use the cached listing"), suppress(FileNotFoundError, FileExistsError):
        os.link(cache, listing)
    known = load_folders(listing, key)
    with Tree(repo) as tree:
        _list_folders(survey, tree, rules, known)
        if len(survey.fresh) > len(known) // _REWRITE_RATIO or known.keys() != survey.folders.keys():
            survey.fresh = {}
            save_folders(listing, cache, key, survey.folders)
        if "" not in survey.folders:
            raise HostError(f"cannot list {repo}", "check its permissions")
        _hide_aliases(survey, tree)
    return survey


def is_secret(tree: Tree, rules: Rules, path: str, is_file: bool) -> bool:
    """Tell whether the path is hidden for its name, for its content, or by the policy."""
    if rule := rules.hides(path, not is_file):
        is_virtualenv = not is_file and os.path.isfile(f"{tree.root}/{path}/{builtin.VIRTUALENV_MARK}")
        return rule.key == "hide" or not is_virtualenv
    if not is_file or not is_judged_by_content(path) or rules.is_revealed(path):
        return False
    with suppress(PermissionError):
        return holds_secret(tree.read(path, _MAX_SCANNED_BYTES) or b"")
    return True


def files_below(tree: Tree, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield everything but folders at or below a path, passing over what we may not read."""
    pending = [top]
    while pending:
        path = pending.pop()
        with suppress(PermissionError):
            status = None if builtin.is_too_deep(path) else tree.stat(path)
            if status and stat.S_ISDIR(status.st_mode):
                pending += [f"{path}/{name}" for name in tree.names(path) if name != ".git"]
            elif status:
                yield path, status


def _list_folders(survey: Survey, tree: Tree, rules: Rules, known: dict[str, Folder]) -> None:
    """Walk the repository, reading only the folders that changed. Notable names are inspected on every run."""
    root = os.open(survey.repo, FOLDER)
    pending = [""]
    try:
        for path in pending:
            try:
                status = os.stat(path or ".", dir_fd=root, follow_symlinks=False)
                folder = known.get(path)
                if folder is None or folder[1] != status.st_ctime_ns or folder[0] != status.st_ino:
                    folder = survey.fresh[path] = read_folder(root, path, rules, survey.started)
            except (FileNotFoundError, NotADirectoryError):  # it was removed meanwhile
                continue
            except PermissionError:  # nobody knows what it holds
                survey.hidden.add(path)
                continue
            survey.folders[path] = folder
            if is_foreign(status):
                survey.foreign = path or "."
            if folder[4]:
                pending += folder[4].split("\0")
            if folder[5]:
                notable = (join(path, name) for name in folder[5].split("/"))
                pending += [each for each in notable if _inspect(survey, tree, rules, each)]
    finally:
        os.close(root)


def _inspect(survey: Survey, tree: Tree, rules: Rules, path: str) -> bool:
    """Record in the survey what a notable path is, and tell whether it is a folder to list."""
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
    elif name == builtin.VIRTUALENV_MARK and folder and tree.stat(f"{folder}/bin/python"):
        survey.virtualenvs.add(folder)
    elif is_link and may_lead_to_held(name) and (target := _link_target(survey, path)) and not os.path.isabs(target):
        survey.host_runs.add(f"{target}/workflows" if name.lower() in builtin.HELD_PARENTS else target)
    if is_foreign(status) and name != ".git" and path not in survey.hidden:
        survey.foreign = path
    return is_dir and path not in survey.hidden and name != ".git"


def _link_target(survey: Survey, path: str) -> str:
    """Return where a link leads: as a relative path inside the repository, or else as an absolute one."""
    target = os.path.realpath(f"{survey.repo}/{path}")
    return "" if target == survey.repo else target.removeprefix(survey.repo + "/")


def _hide_aliases(survey: Survey, tree: Tree) -> None:
    """Hide the other names of each secret: the target of a hidden symbolic link, and hard links."""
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
