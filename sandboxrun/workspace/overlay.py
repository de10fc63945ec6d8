"""The overlay workspace. Nothing is copied: a layer of whiteouts between repository and writes hides the secrets."""

import os
import stat

from sandboxrun.fs.mounts import Overlay
from sandboxrun.fs.tree import Tree
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import ancestors
from sandboxrun.policy.rules import Rules
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey

OPAQUE = "user.overlay.opaque"


def make_overlay(survey: Survey, rules: Rules, files: str, scratch: str) -> Workspace:
    masks, work, view = (os.path.join(scratch, name) for name in ("masks", "work", "view"))
    for folder in (files, masks, work, view):
        os.mkdir(folder, 0o700)
    # The host's own .git is masked too: the command gets a scratch one.
    _lay_whiteouts(survey, masks, survey.private | _likely_secrets(survey, rules))
    return Workspace("overlay", files, view, (Overlay((masks, survey.repo), files, work, view),))


def _likely_secrets(survey: Survey, rules: Rules) -> set[str]:
    """Names that the host might create during the run: the usual ones at the top and beside a secret, and backups."""
    likely = {f"{secret}~" for secret in survey.secrets if len(os.fsencode(secret)) < 255}
    for folder in {"", *(secret.rpartition("/")[0] for secret in survey.secrets)}:
        likely.update(join(folder, name) for name in set(builtin.USUAL_SECRETS).difference(survey.names(folder)))
    return {path for path in likely if rules.hides(path, False) and not builtin.is_too_deep(path)}


def _lay_whiteouts(survey: Survey, masks: str, paths: set[str]) -> None:
    paths = {path for path in paths if path.rpartition("/")[0] in survey.folders and paths.isdisjoint(ancestors(path))}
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
