"""Which repository a command is about, and where its state lives."""

import os

from msgspec import Struct

from sandboxrun.errors import UsageError
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.load import home_folder
from sandboxrun.policy.patterns import ancestors, is_within
from sandboxrun.sandbox.root import MARKER, SYSTEM
from sandboxrun.store.state import open_state, repository_folder, state_path


class Place(Struct, frozen=True):
    repo: str
    state: str

    @property
    def folder(self) -> str:
        return repository_folder(self.state, self.repo)

    @property
    def policy_cache(self) -> str:
        return f"{self.state}/policy-trees"


def find_repository(caller: Caller) -> str:
    cwd = os.path.realpath(caller.cwd)
    if caller.repo is not None:
        repo = os.path.realpath(os.path.join(cwd, caller.repo))
    else:
        repo = next((folder for folder in (cwd, *ancestors(cwd)) if _is_top_level(folder)), cwd)
    if not os.path.isdir(repo):
        raise UsageError(f"{repo} is not a folder", "give --repo an existing folder")
    return repo


def _is_top_level(folder: str) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.exists(f"{folder}/.git/HEAD")


def refuse_nesting() -> None:
    if os.path.exists(MARKER) or "SANDBOXRUN_RUN" in os.environ:
        raise UsageError("sandboxrun cannot run inside sandboxrun", "narrow the outer run with --profile instead")


def open_place(caller: Caller) -> Place:
    refuse_nesting()
    repo = find_repository(caller)
    if repo == "/" or repo in SYSTEM or is_within(os.path.realpath(home_folder(caller.environ)), repo):
        problem = f"{repo} holds your home folder or the system, so it cannot be the repository"
        raise UsageError(problem, "change to a project's folder, or name one with --repo")
    return Place(repo, open_state(state_path(caller.environ, caller.cwd), repo))
