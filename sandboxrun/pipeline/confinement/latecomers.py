"""Secrets that the host creates during a run. An overlay or a shared folder would show them, so we keep looking."""

import stat
from collections.abc import Callable

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs import clock
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.patterns import is_within
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.workspace.listing import Files
from sandboxrun.workspace.space import Workspace
from sandboxrun.workspace.survey import Survey, take_survey

LOOK_SECONDS = 0.2


class Latecomers:
    def __init__(
        self, scene: Scene, workspace: Workspace, view: int, supervisor: Supervisor, found: Callable[[Finding], None]
    ) -> None:
        self.concealed: set[str] = set()
        self._scene, self._view, self._supervisor, self._found = scene, view, supervisor, found
        self._shared = workspace.shared
        self._known = scene.survey.private
        if workspace.overlays or workspace.shared:
            supervisor.loop.every(LOOK_SECONDS, self._look, share=30)

    def _look(self) -> None:
        run = self._scene.run
        try:
            files = Files(f"{run.repo_folder}/listing", f"{run.scratch}/later-listing")
            now = take_survey(self._scene.survey.repo, self._scene.rules, files, clock.stamp(run.scratch))
            (self._stop_if_shared if self._shared else self._conceal)(now)
        except (OSError, SandboxrunError) as error:
            self._stop(str(error))

    def _conceal(self, now: Survey) -> None:
        from sandboxrun.workspace.live import conceal

        survey = self._scene.survey
        survey.secrets += [path for path in now.secrets if path not in survey.hidden]
        survey.hidden |= now.hidden
        # Each time anew: the overlay may have cached a name as absent, and can forget that.
        for path in now.private - self._known:
            with Tree(self._scene.run.files) as written:
                if not _is_own(written, path):
                    self.concealed.add(path)
                    conceal(self._view, path.split("/"))

    def _stop_if_shared(self, now: Survey) -> None:
        """Nothing can be taken out of a folder that is the host's own."""
        late = now.private - self._known
        if exposed := [path for path in late if any(is_within(path, store) for store in self._shared)]:
            self._known |= late
            self._stop(f"{min(exposed)} appeared in a folder that the copy shares with you")

    def _stop(self, reason: str) -> None:
        self._found(Finding("builtin.hidden", "hold", f"stopped, since a new secret could not be hidden: {reason}"))
        self._supervisor.stop(gently=False)


def _is_own(written: Tree, path: str) -> bool:
    """Whether the command's own file, or its deletion, already covers the host's."""
    try:
        status = written.stat(path)
    except PermissionError:
        return False
    return status is not None and not stat.S_ISDIR(status.st_mode)
