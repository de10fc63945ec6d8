"""What a scan needs, on disk, so that a run's work can be found after sandboxrun itself was killed."""

from msgspec.structs import replace

from sandboxrun.fs import stored
from sandboxrun.workspace.listing import load_folders
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey


def save_baseline(path: str, workspace: Workspace, survey: Survey) -> None:
    stored.save(path, (workspace, replace(survey, folders={})), sync=False)


def load_baseline(path: str, listing: str) -> tuple[Workspace, Survey]:
    workspace, survey = stored.load(path, tuple[Workspace, Survey])
    return workspace, replace(survey, folders=load_folders(listing) | survey.fresh)
