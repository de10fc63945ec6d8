"""The repository as one run, or one later apply, finds it."""

import os
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from sandboxrun.fs import clock
from sandboxrun.fs.mounts import relocated
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import Change, Touch
from sandboxrun.judge.facts import Facts
from sandboxrun.pipeline.request import Caller
from sandboxrun.policy.rules import Rules
from sandboxrun.store.runs import Run
from sandboxrun.workspace.facts import gather_facts
from sandboxrun.workspace.git.host import Checkout, open_checkouts
from sandboxrun.workspace.listing import Files
from sandboxrun.workspace.survey import Survey, take_survey


class Scene(Struct, frozen=True):
    caller: Caller
    run: Run
    rules: Rules
    survey: Survey
    checkouts: list[Checkout]
    memo: dict[str, Any] = {}  # what a stage has worked out, and another would only work out again
    notes: list[str] = []  # for the summary, from any stage
    moves: dict[str, str] = {}  # without mounts, where each folder that would be mounted really is

    def inside(self, text: str) -> str:
        """A path as the command must be told it."""
        return relocated(text, self.moves)

    def facts(self, repo: Tree, changes: Iterable[Change], touches: Iterable[Touch]) -> Facts:
        paths = {touch.path: touch.is_dir for touch in touches} | {c.path: c.kind == "dir" for c in changes}
        return gather_facts(repo, self.survey, self.rules, self.checkouts, paths)


def open_scene(caller: Caller, run: Run, repo: str, rules: Rules) -> Scene:
    remove(run.scratch)
    os.mkdir(run.scratch, 0o700)
    survey = take_survey(repo, rules, Files(f"{run.repo_folder}/listing", run.listing), clock.stamp(run.scratch))
    return Scene(caller, run, rules, survey, open_checkouts(repo, survey.checkouts, caller.environ))
