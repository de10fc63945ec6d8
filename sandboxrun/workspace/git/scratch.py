"""The command's .git: built from a short list of the user's, with their objects shared read-only."""

import os
import re
import shutil

from sandboxrun.fs.mounts import Bind
from sandboxrun.fs.tree import Tree
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.git.host import Checkout
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.overlay import copy_folder_modes
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey

_PER_WORKTREE = ("HEAD", "index", "info/sparse-checkout")
_COMMON = ("refs", "packed-refs", "reftable", "shallow", "info/exclude", "info/attributes")
_SETTINGS = (
    r"user\.(name|email)|extensions\.(objectformat|refstorage)|branch\..*\.merge"
    r"|core\.(repositoryformatversion|filemode|symlinks|ignorecase|autocrlf|eol|sparsecheckout|sparsecheckoutcone)"
)
# The workspace's files have other inodes and ctimes than the index knows, and nothing is worth packing.
_FIXED = [("core.checkstat", "minimal"), ("core.trustctime", "false"), ("gc.auto", "0")]


def make_scratch_gits(workspace: Workspace, survey: Survey, checkouts: list[Checkout]) -> list[Bind]:
    """Returns the mounts that the scratch folders need."""
    visible = [checkout for checkout in checkouts if not survey.is_hidden(join(checkout.path, ".git"))]
    mounts = []
    for number, checkout in enumerate(visible):
        mounts.append(Bind(f"{checkout.common_dir}/objects", f"/run/sandboxrun/objects/{number}"))
        _make(checkout, os.path.join(workspace.files, checkout.path, ".git"), mounts[-1].target)
    with Tree(workspace.files) as tree:
        copy_folder_modes(survey, tree, {folder for c in visible for folder in ancestors(join(c.path, ".git"))})
    return mounts


def _make(checkout: Checkout, scratch: str, objects: str) -> None:
    for folder in ("objects/info", "info"):
        os.makedirs(f"{scratch}/{folder}")
    for source, names in ((checkout.git_dir, _PER_WORKTREE), (checkout.common_dir, _COMMON)):
        for name in names:
            if os.path.isdir(f"{source}/{name}"):
                shutil.copytree(f"{source}/{name}", f"{scratch}/{name}", copy_function=shutil.copyfile)
            elif os.path.isfile(f"{source}/{name}"):
                shutil.copy2(f"{source}/{name}", f"{scratch}/{name}")
    settings = [(key, value) for key, value in checkout.config if re.fullmatch(_SETTINGS, key)]
    for name, text in (("config", _config_text(settings + _FIXED)), ("objects/info/alternates", objects + "\n")):
        with open(f"{scratch}/{name}", "wb") as file:
            file.write(os.fsencode(text))


def _config_text(settings: list[tuple[str, str]]) -> str:
    lines = []
    for key, value in settings:
        section, _, name = key.rpartition(".")
        section, _, subsection = section.partition(".")
        header = f"{section} {_quoted(subsection)}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
