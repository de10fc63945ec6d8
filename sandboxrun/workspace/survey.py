"""The repository at the start of a run: what it holds, and what of that the command must not see."""

import os
import stat
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec import Struct, field

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs import nfs
from sandboxrun.fs.paths import ancestors, join, name_of, parent_of
from sandboxrun.fs.tree import FOLDER, Tree, opened
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.repo.blobs import blob_id, committed_blobs
from sandboxrun.repo.git import open_checkouts
from sandboxrun.secrets.files import Standing, is_hidden_file, kind_of
from sandboxrun.workspace.listing import (
    Folder,
    cache_key,
    changed_among,
    files_below,
    is_foreign,
    load_folders,
    may_lead_to_held,
    read_folder,
    save_folders,
)
from sandboxrun.workspace.versions import SyncState, SyncStep

_MAX_SCANNED_BYTES = 1 << 20
_FEW_FOLDERS, _FEW_FILES, _FEW_CHECKOUTS = 400, 4000, 3
_REWRITE_RATIO = 100  # reading one folder in this many again is cheaper than rewriting the cache


class Survey(Struct):
    repo: str
    started: int  # see fs.clock
    folders: dict[str, Folder] = {}  # the nearest to the top first
    fresh: dict[str, Folder] = {}  # the folders that differ from the run's stored listing
    hidden: set[str] = set()
    secrets: list[str] = []  # the paths that are hidden for their name or content, or by the policy
    masked: set[str] = set()  # files of settings, which are shown with a placeholder for each credential
    harmless: set[str] = set()  # paths with a secret's name that are shown, since git has them and they hold none
    listed: dict[str, int] = {}  # the ctime of each file whose content matters
    outside: list[str] = []  # host paths that a hidden link leads to
    checkouts: list[str] = []  # folders with a .git, hidden or not
    virtualenvs: set[str] = set()
    host_runs: set[str] = set()
    foreign: str | None = None  # a path of another user or group
    synced: SyncState = field(default_factory=SyncState)

    @property
    def top_mode(self) -> int:
        """The mode for the top folder of a workspace."""
        return self.folders[""][2] & 0o777 | 0o700

    @property
    def private(self) -> set[str]:
        """The paths that the command must neither see as they are nor change."""
        return self.hidden | {join(checkout, ".git") for checkout in self.checkouts}

    @property
    def is_small(self) -> bool:
        """Whether watching every folder and asking git for its status take only a few milliseconds."""
        if len(self.folders) > _FEW_FOLDERS or len(self.checkouts) > _FEW_CHECKOUTS:
            return False
        return sum(folder[3].count("/") for folder in self.folders.values()) <= _FEW_FILES

    def names(self, folder: str) -> list[str]:
        names = self.folders[folder][3] if folder in self.folders else ""
        return names.split("/") if names else []

    def correct(self, folder: str, inode: int, missing: Collection[str]) -> None:
        """Record what a copy found in a folder that the host changed after the survey."""
        _, _, mode, _, subfolders, notable = self.folders[folder]
        names = "/".join(name for name in self.names(folder) if name not in missing)
        self.folders[folder] = self.fresh[folder] = (inode, 0, mode, names, subfolders, notable)

    def record(self, step: SyncStep) -> None:
        """Make a path count from now on as if the run had started with it as it is now."""
        folder, _, name = step.path.rpartition("/")
        self.synced.record(step)
        if step.folder:
            self.folders[step.path] = (step.folder[0], 0, step.folder[1], "/".join(self.names(step.path)), "", "")
        else:
            self.folders.pop(step.path, None)
        if (old := self.folders.get(folder)) and (f"/{name}/" in f"/{old[3]}/") != step.exists:
            names = join(old[3], name) if step.exists else f"/{old[3]}/".replace(f"/{name}/", "/").strip("/")
            self.folders[folder] = (*old[:3], names, *old[4:])

    def hide(self, path: str) -> None:
        if kind_of(path) == "settings" and not self.is_hidden(path) and path in self.listed:
            self.masked.add(path)
        else:
            self.hidden.add(path)
            self.secrets.append(path)

    def is_outdated(self) -> bool:
        """Tell whether a new survey could find another secret."""
        with suppress(OSError), opened(self.repo, FOLDER) as top:  # a path that is gone is a change too
            ctimes = {path: os.stat(path, dir_fd=top, follow_symlinks=False).st_ctime_ns for path in self.listed}
            return ctimes != self.listed or bool(changed_among(self.repo, self.folders))
        return True

    def is_hidden(self, path: str) -> bool:
        return path in self.hidden or any(folder in self.hidden for folder in ancestors(path))


def take_survey(repo: str, rules: Rules, environ: Mapping[str, str], cache: str, listing: str, started: int) -> Survey:
    """Survey the repository. Its runs share `cache`, and `listing` is this run's copy, for a scan after a crash."""
    survey, key = Survey(repo, started), cache_key(rules)
    if rules.hide.rules:  # each set of patterns has its own, so that switching between policies stays fast
        cache += f"-{zlib.crc32(ascii([rule.value for rule in rules.hide.rules]).encode()):08x}"
    # The first run has no cache, and a run that surveys again already has its listing.
    with log.best_effort("use the cached listing"), suppress(FileNotFoundError, FileExistsError):
        os.link(cache, listing)
    known = load_folders(listing, key)
    with Tree(repo) as tree:
        pending, suspects = [""], changed_among(repo, known, or_foreign=True)
        while pending:
            pending = _ask_git(survey, tree, environ, _list_folders(survey, tree, rules, known, suspects, pending))
        has_other_folders = len(known) != len(survey.folders) or not survey.fresh.keys() <= known.keys()
        if has_other_folders or len(survey.fresh) > len(known) // _REWRITE_RATIO:
            survey.fresh = {}
            save_folders(listing, cache, key, survey.folders)
        if "" not in survey.folders:
            raise HostError(f"cannot list {repo}", "check its permissions")
        _hide_aliases(survey, tree)
    return survey


def is_secret(tree: Tree, rules: Rules, path: str, is_file: bool) -> bool:
    """Tell whether a path that the host has created since the survey would be hidden, or get placeholders."""
    if rules.hide.match(path, not is_file):
        return True
    status = tree.stat(path)
    if not (status and _is_listed(tree, rules, path, status)):
        return False
    return not is_file or _is_secret(tree, path, "untracked")


def _list_folders(
    survey: Survey, tree: Tree, rules: Rules, known: dict[str, Folder], suspects: set[str], pending: list[str]
) -> list[str]:
    """Walk these folders, reading only the new and the suspect ones. Return the paths about which git must be asked."""
    undecided: list[str] = []
    with opened(survey.repo, FOLDER) as root:
        for path in pending:
            folder = known.get(path)
            if (folder is None or path in suspects) and not (folder := _refreshed(survey, root, rules, path, folder)):
                continue
            survey.folders[path] = folder
            if folder[4]:
                pending += folder[4].split("\0")
            if folder[5]:
                notable = (join(path, name) for name in folder[5].split("/"))
                pending += [each for each in notable if _inspect(survey, tree, rules, each, undecided)]
    return undecided


def _refreshed(survey: Survey, root: int, rules: Rules, path: str, folder: Folder | None) -> Folder | None:
    """Return a folder as it is now, or None if it cannot be listed."""
    try:
        status = os.stat(path or ".", dir_fd=root, follow_symlinks=False)
        if folder is None or folder[:2] != (status.st_ino, status.st_ctime_ns):
            folder = survey.fresh[path] = read_folder(root, path, rules, survey.started)
    except FileNotFoundError, NotADirectoryError:  # it was removed meanwhile
        return None
    except PermissionError:  # nobody knows what it holds
        survey.hidden.add(path)
        return None
    if is_foreign(status):
        survey.foreign = path or "."
    return folder


def _inspect(survey: Survey, tree: Tree, rules: Rules, path: str, undecided: list[str]) -> bool:
    """Record in the survey what a notable path is, and tell whether it is a folder to list."""
    status = tree.stat(path)
    if status is None:
        return False
    folder, _, name = path.rpartition("/")
    is_dir, is_link, is_file = (test(status.st_mode) for test in (stat.S_ISDIR, stat.S_ISLNK, stat.S_ISREG))
    if name == ".git":
        survey.checkouts.append(folder)
    is_special = not (is_dir or is_link or is_file) or nfs.is_remnant(*tree.at(path))  # it may have been a secret
    if builtin.is_too_deep(path) or is_special or (builtin.is_git(name) and name != ".git"):
        survey.hidden.add(path)
    elif rules.hide.match(path, not is_file or name == ".git"):
        survey.hide(path)
    elif _is_listed(tree, rules, path, status):
        if is_file:
            survey.listed[path] = status.st_ctime_ns
        answers = (
            {_is_secret(tree, path, standing) for standing in ("untracked", "committed")} if is_file else {is_link}
        )
        if is_dir or len(answers) > 1:
            undecided.append(path)
            return False
        if True in answers:
            survey.hide(path)
    elif name == builtin.VIRTUALENV_MARK and folder and tree.stat(f"{folder}/bin/python"):
        survey.virtualenvs.add(folder)
    elif is_link and may_lead_to_held(path) and (target := _link_target(survey, path)) and not os.path.isabs(target):
        parts = [name_of(held) for held in builtin.HELD if parent_of(held) == name.lower()]
        survey.host_runs.update([f"{target}/{part}" for part in parts] or [target])
    if is_foreign(status) and name != ".git" and path not in survey.hidden:
        survey.foreign = path
    return is_dir and path not in survey.hidden and name != ".git"


def _is_listed(tree: Tree, rules: Rules, path: str, status: os.stat_result) -> bool:
    """Tell whether the table of secret files applies. It knows no virtualenv, and folders only by a secret's name."""
    if not (kind := kind_of(path)) or rules.is_revealed(path):
        return False
    if stat.S_ISDIR(status.st_mode):
        return kind == "secret" and not tree.stat(f"{path}/{builtin.VIRTUALENV_MARK}")
    return stat.S_ISREG(status.st_mode) or kind in ("secret", "store")


def _is_secret(tree: Tree, path: str, standing: Standing) -> bool:
    with suppress(PermissionError):  # nobody knows what it holds
        return is_hidden_file(path, lambda: tree.read(path, _MAX_SCANNED_BYTES), standing)
    return True


def _ask_git(survey: Survey, tree: Tree, environ: Mapping[str, str], paths: list[str]) -> list[str]:
    """Decide about paths that are harmless only if HEAD has them. Return the folders among those, to be listed."""
    blobs = committed_blobs(open_checkouts(survey.repo, survey.checkouts, environ), paths) if paths else {}
    tracked_folders = {folder for path in blobs for folder in ancestors(path)}
    folders = [path for path in paths if path in tracked_folders and path not in survey.listed]
    for path in paths:
        if path in survey.listed:
            is_secret = _is_secret(tree, path, _standing(tree, path, blobs.get(path)))
        else:
            is_secret = path not in folders
        (survey.hide if is_secret else survey.harmless.add)(path)
    return folders


def _standing(tree: Tree, path: str, blob: str | None) -> Standing:
    """Compare a file with its blob. No filter is run, so a file that git stores encrypted counts as changed."""
    if not blob:
        return "untracked"
    with suppress(PermissionError):
        data = tree.read(path, _MAX_SCANNED_BYTES) or b""
        if blob in (blob_id(len(blob), data), blob_id(len(blob), data.replace(b"\r\n", b"\n"))):
            return "committed"
    return "changed"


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
