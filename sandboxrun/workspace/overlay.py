"""The workspace, which takes the command's writes, and its usual kind: an overlay whose whiteouts hide the secrets."""

import os
import stat
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import OverlayRefused
from sandboxrun.fs import durable, stored
from sandboxrun.fs.paths import ancestors, join, parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.linux.mounts import Mount, Overlay
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.files import STAGING_AREA, USUAL_SECRETS
from sandboxrun.workspace.listing import is_foreign, load_folders
from sandboxrun.workspace.placeholders import show_masked
from sandboxrun.workspace.snapshot import copy_if, union_files
from sandboxrun.workspace.survey import Survey
lazy from sandboxrun.workspace.editables import updated_records

_SAMPLED_FILES, _LINKS_PER_WHITEOUT = 50, 10_000


class Workspace(Struct, frozen=True):
    kind: Literal["overlay", "copy"]
    files: str  # holds all that the command writes, each at its own path
    view: str  # the whole tree as the command sees it
    overlays: tuple[Overlay, ...] = ()  # what must be mounted for `view` to show it
    mounts: tuple[Mount, ...] = ()  # what it needs beside `view`
    shared: tuple[str, ...] = ()  # the folders that a copy reads straight from the repository
    copied: dict[str, int] = {}  # the inode of each folder of a copy
    ready: int = 0  # when the copy was complete; see fs.clock
    altered: dict[str, str] = {}  # where we made a copy differ from the repository: the link text or the digest
    digests: dict[str, str] = {}  # of every file of a copy, on a filesystem where a write may leave the ctime alone


def save_baseline(run: RunFolder, workspace: Workspace, survey: Survey) -> None:
    """Store what a scan needs, so that the run's work can be found even if sandboxrun itself is killed."""
    stored.save(run.baseline, (workspace, replace(survey, folders={})), sync=False)


def load_baseline(run: RunFolder, repo: str) -> tuple[Workspace, Survey]:
    """Load what `save_baseline` stored. The repository, and with it the run's folder, may have moved since."""
    workspace, survey = stored.load(run.baseline, tuple[Workspace, Survey])
    folders = load_folders(run.listing) | survey.fresh
    return replace(workspace, files=run.files), replace(survey, repo=repo, folders=folders)


def make_overlay(survey: Survey, rules: Rules, run: RunFolder) -> Workspace:
    if foreign := survey.foreign or _foreign_file(survey):
        raise OverlayRefused(f"an overlay cannot write to {foreign}, which has another owner or group")
    files = run.files
    masks, work = f"{run.scratch}/masks", f"{run.scratch}/work"
    for folder in (files, masks, work):
        os.mkdir(folder, 0o700)
    try:
        # The host's own .git is masked too: the command gets a scratch one.
        _make_top_layer(survey, masks, survey.private | _likely_secrets(survey, rules), union_files(survey, rules))
    except PermissionError:  # as on overlayfs, which takes no whiteouts
        raise OverlayRefused("the state folder's filesystem cannot hold an overlay") from None
    if survey.virtualenvs:
        _update_uv_records(survey, files, masks)
    # The overlay is mounted over its own top layer, in a namespace of the run's, so it needs no further folder.
    return Workspace("overlay", files, masks, (Overlay((masks, survey.repo), files, work, masks),))


def copy_folder_modes(survey: Survey, tree: Tree, folders: set[str]) -> None:
    """Give folders the modes that they have in the repository. An overlay shows those of its topmost layer."""
    for folder in sorted(folders, reverse=True):
        os.fchmod(tree.folder(folder), survey.folders[folder][2])


def _update_uv_records(survey: Survey, files: str, masks: str) -> None:
    with Tree(files) as upper, Tree(masks) as top:
        for path, content, folders in updated_records(survey, files, is_copy=False):
            if folders:
                parent, name = top.at(path, create=True)
                durable.replace(name, content, sync=False, dir_fd=parent)
                copy_folder_modes(survey, top, set(ancestors(path)))
                copy_folder_modes(survey, upper, {*folders, *(step for each in folders for step in ancestors(each))})


def _likely_secrets(survey: Survey, rules: Rules) -> set[str]:
    """Return secrets that the host might create later: backups, and the usual names at the top or beside a secret."""
    likely = {STAGING_AREA, *(f"{secret}~" for secret in survey.secrets if len(os.fsencode(secret)) < 255)}
    for folder in {"", *(parent_of(secret) for secret in survey.secrets)}:
        likely.update(join(folder, name) for name in set(USUAL_SECRETS).difference(survey.names(folder)))
    return {path for path in likely if rules.hides(path, False) and not builtin.is_too_deep(path)}


def _make_top_layer(survey: Survey, masks: str, hidden: set[str], union: Iterable[str]) -> None:
    """Fill the layer that covers the repository. Union files are copied, so that no other landing alters their base."""
    hidden = {path for path in hidden if parent_of(path) in survey.folders and hidden.isdisjoint(ancestors(path))}
    with Tree(masks) as tree, Tree(survey.repo) as repo:
        for number, path in enumerate(sorted(hidden)):
            parent, name = tree.at(path, create=True)
            if number % _LINKS_PER_WHITEOUT == 0:  # a link is cheaper than an inode each
                os.mknod(whiteout := f"{masks}-{number}", stat.S_IFCHR, 0)
            os.link(whiteout, name, dst_dir_fd=parent)
        show_masked(survey, tree)
        copied = [path for path in union if copy_if(repo, tree, path, bool)]
        folders = {folder for path in (*hidden, *survey.masked, *copied) for folder in ancestors(path)}
        copy_folder_modes(survey, tree, folders)


def _foreign_file(survey: Survey) -> str | None:
    """Look again at the files nearest the top. A change of owner does not make the survey read a folder again."""
    paths = (join(folder, name) for folder in survey.folders for name in survey.names(folder))
    with Tree(survey.repo) as tree:
        root = tree.folder("")
        for path in islice(paths, _SAMPLED_FILES):
            try:
                status = os.stat(path, dir_fd=root, follow_symlinks=False)
            except OSError:  # it is gone or out of reach, and this is only a sample
                continue
            if is_foreign(status):
                return path
    return None
