"""Secrets that the host creates during a run. An overlay would show them, so they are looked for and taken out."""

import stat
from collections.abc import Callable

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs import clock
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.scene import Scene
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.workspace.listing import Files, join
from sandboxrun.workspace.survey import take_survey

LOOK_SECONDS = 0.2


class Latecomers:
    def __init__(self, scene: Scene, view: int, supervisor: Supervisor, found: Callable[[Finding], None]) -> None:
        self.concealed: set[str] = set()
        self._scene, self._view, self._supervisor, self._found = scene, view, supervisor, found
        self._known = scene.survey.hidden | {join(checkout, ".git") for checkout in scene.survey.checkouts}
        supervisor.loop.every(LOOK_SECONDS, self._look, share=30)

    def _look(self) -> None:
        from sandboxrun.workspace.live import conceal

        run, survey = self._scene.run, self._scene.survey
        try:
            files = Files(f"{run.repo_folder}/listing", f"{run.scratch}/later-listing")
            now = take_survey(survey.repo, self._scene.rules, files, clock.stamp(run.scratch))
            survey.secrets += [path for path in now.secrets if path not in survey.hidden]
            survey.hidden |= now.hidden
            # Each time anew: the overlay may have cached a name as absent, and can forget that.
            for path in (now.hidden | {join(checkout, ".git") for checkout in now.checkouts}) - self._known:
                with Tree(run.files) as written:
                    if not _is_own(written, path):
                        self.concealed.add(path)
                        conceal(self._view, path.split("/"))
        except (OSError, SandboxrunError) as error:
            self._found(Finding("builtin.hidden", "hold", f"stopped, since a new secret could not be hidden: {error}"))
            self._supervisor.stop(gently=False)


def _is_own(written: Tree, path: str) -> bool:
    """Whether the command's own file, or its deletion, already covers the host's."""
    try:
        status = written.stat(path)
    except PermissionError:
        return False
    return status is not None and not stat.S_ISDIR(status.st_mode)
