"""A workspace: the folder that takes the command's writes, and how to show it at the repository's path."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.fs import stored
from sandboxrun.linux.mounts import Mount, Overlay
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.listing import load_folders
from sandboxrun.workspace.survey import Survey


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


def save_baseline(run: RunFolder, workspace: Workspace, survey: Survey) -> None:
    """Store what a scan needs, so that the run's work can be found even if sandboxrun itself is killed."""
    stored.save(run.baseline, (workspace, replace(survey, folders={})), sync=False)


def load_baseline(run: RunFolder) -> tuple[Workspace, Survey]:
    workspace, survey = stored.load(run.baseline, tuple[Workspace, Survey])
    return workspace, replace(survey, folders=load_folders(run.listing) | survey.fresh)
