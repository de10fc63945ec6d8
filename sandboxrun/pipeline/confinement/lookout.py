"""Watching a live run, and telling of a forbidden touch as it happens."""

from collections.abc import Collection

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Touch
from sandboxrun.judge.paths import Paths
from sandboxrun.judge.touches import judge_touches
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.scene import Scene
from sandboxrun.sandbox.loop import Loop
from sandboxrun.workspace.watcher import Watcher

_REST_SECONDS = 0.01
_SETTLE_SECONDS = 0.15  # long enough for a temporary file to be renamed onto its target
_MAX_TOLD = 20


class Lookout:
    def __init__(
        self, scene: Scene, view: int, loop: Loop, concealed: Collection[str], unsure: Collection[str]
    ) -> None:
        """Files with a name in `unsure` can be judged only by their content, at the end."""
        self._unsure = unsure
        self._scene, self._loop = scene, loop
        self._watcher = Watcher(view, scene.survey, scene.rules, concealed)
        self._told = 0
        self._is_due = False
        loop.in_batches(self._watcher.fileno(), self._drain, _REST_SECONDS)

    def _drain(self) -> None:
        self._watcher.drain()
        if self._watcher.recent and not self._is_due and self._told < _MAX_TOLD:
            self._is_due = True
            batch, self._watcher.recent = self._watcher.recent, []
            self._loop.after(_SETTLE_SECONDS, lambda: self._tell(batch))

    def _tell(self, batch: list[str]) -> None:
        self._watcher.drain()
        touches = self._watcher.touches()
        recent = [touches[path] for path in batch if path.rpartition("/")[2] not in self._unsure]
        with Tree(self._scene.survey.repo) as repo:
            paths = Paths(self._scene.rules, self._scene.facts(repo, (), recent), self._watcher.virtualenvs())
            for finding in judge_touches(paths, recent, touches):
                self._told += 1
                if self._told <= _MAX_TOLD:
                    self._scene.caller.notify(redacted(self._scene, finding))
        self._is_due = False
        self._drain()

    def finish(self) -> tuple[tuple[Touch, ...], bool]:
        """Every touch, and whether some went unseen."""
        return self._watcher.finish(), self._watcher.lost_events

    def fileno(self) -> int:
        return self._watcher.fileno()

    def close(self) -> None:
        self._watcher.close()
