"""Where the command works at another path than the repository's, what names that path must name the copy's."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator

from sandboxrun.fs.mounts import relocated
from sandboxrun.fs.tree import Tree
from sandboxrun.policy.patterns import ancestors
from sandboxrun.workspace.listing import join
from sandboxrun.workspace.survey import Survey

_MAX_SCRIPT_BYTES = 1 << 20


def repoint(
    survey: Survey, copy: Tree, place: str, links: Iterable[str], may_alter: Callable[[str], bool]
) -> dict[str, str]:
    """`links` are the copy's absolute ones. Returns the link text or the digest of each path that was altered."""
    moves, altered = {survey.repo: place}, {}
    for path in links:
        old = copy.readlink(path)
        if (old + "/").startswith(survey.repo + "/") and may_alter(path):
            parent, name = copy.at(path)
            altered[path] = place + old.removeprefix(survey.repo)
            os.unlink(name, dir_fd=parent)
            os.symlink(altered[path], name, dir_fd=parent)
    for path in _virtualenv_files(survey):
        text = os.fsdecode(copy.read(path, _MAX_SCRIPT_BYTES) or b"")
        if "\0" not in text and (new := relocated(text, moves)) != text and may_alter(path):
            _replace(copy, path, os.fsencode(new))
            altered[path] = copy.digest(path)
    return altered


def _virtualenv_files(survey: Survey) -> Iterator[str]:
    """Scripts, and what editable installs leave."""
    for virtualenv in survey.virtualenvs:
        yield from (f"{virtualenv}/bin/{name}" for name in survey.names(f"{virtualenv}/bin"))
    for folder in survey.folders:
        if folder.endswith("/site-packages") and not survey.virtualenvs.isdisjoint(ancestors(folder)):
            for name in survey.names(folder):
                if name.endswith((".pth", ".egg-link")) or name.startswith(("__editable__", "_editable_impl_")):
                    yield join(folder, name)


def _replace(copy: Tree, path: str, content: bytes) -> None:
    parent, name = copy.at(path)
    mode = stat.S_IMODE(os.stat(name, dir_fd=parent).st_mode)
    os.unlink(name, dir_fd=parent)
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb") as file:
        file.write(content)
        os.fchmod(file.fileno(), mode)
