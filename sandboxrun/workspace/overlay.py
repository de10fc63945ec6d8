"""The overlay workspace. Nothing is copied: a layer of whiteouts between repository and writes hides the secrets."""

import os
import stat

from sandboxrun.errors import OverlayRefused
from sandboxrun.fs.paths import ancestors, join, parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge import builtin
from sandboxrun.judge.rules import Rules
from sandboxrun.linux.mounts import Overlay
from sandboxrun.repo.state import RunFolder
from sandboxrun.secrets.files import USUAL_SECRETS
from sandboxrun.workspace.listing import foreign_file
from sandboxrun.workspace.survey import Survey
from sandboxrun.workspace.workspace import Workspace

OPAQUE = "user.overlay.opaque"


def make_overlay(survey: Survey, rules: Rules, run: RunFolder) -> Workspace:
    if foreign := survey.foreign or foreign_file(survey.repo, survey.folders):
        raise OverlayRefused(f"an overlay cannot write to {foreign}, which has another owner or group")
    files = run.files
    masks, work, view = (os.path.join(run.scratch, name) for name in ("masks", "work", "view"))
    for folder in (files, masks, work, view):
        os.mkdir(folder, 0o700)
    try:
        # The host's own .git is masked too: the command gets a scratch one.
        _lay_whiteouts(survey, masks, survey.private | _likely_secrets(survey, rules))
    except PermissionError:  # as on overlayfs, which takes no whiteouts
        raise OverlayRefused("the state folder's filesystem cannot hold an overlay") from None
    return Workspace("overlay", files, view, (Overlay((masks, survey.repo), files, work, view),))


def _likely_secrets(survey: Survey, rules: Rules) -> set[str]:
    """Names that the host might create during the run: the usual ones at the top and beside a secret, and backups."""
    likely = {f"{secret}~" for secret in survey.secrets if len(os.fsencode(secret)) < 255}
    for folder in {"", *(parent_of(secret) for secret in survey.secrets)}:
        likely.update(join(folder, name) for name in set(USUAL_SECRETS).difference(survey.names(folder)))
    return {path for path in likely if rules.hides(path, False) and not builtin.is_too_deep(path)}


def _lay_whiteouts(survey: Survey, masks: str, paths: set[str]) -> None:
    paths = {path for path in paths if parent_of(path) in survey.folders and paths.isdisjoint(ancestors(path))}
    with Tree(masks) as tree:
        for path in sorted(paths):
            parent, name = tree.at(path, create=True)
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=parent)
        copy_folder_modes(survey, tree, {folder for path in paths for folder in ancestors(path)})


def copy_folder_modes(survey: Survey, tree: Tree, folders: set[str]) -> None:
    """The topmost layer that has a folder decides its mode."""
    for folder in sorted(folders, reverse=True):
        os.fchmod(tree.folder(folder), survey.folders[folder][2])


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_opaque(folder: int) -> bool:
    """Whether the folder was made anew, so that nothing of the repository shows through it."""
    return OPAQUE in os.listxattr(folder) and os.getxattr(folder, OPAQUE) == b"y"
