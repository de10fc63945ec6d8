"""Telling the user of each forbidden touch while the command still runs."""

from collections.abc import Callable, Collection
from itertools import islice

from sandboxrun.fs.paths import name_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Touch
from sandboxrun.judge.paths import PathJudge, judge_touches
from sandboxrun.linux.loop import Loop
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.watcher import Watcher

_BATCH_SECONDS = 0.01
_REPORT_DELAY_SECONDS = 0.15  # long enough for a temporary file to be renamed onto its target
_MAX_REPORTED = 20


class TouchReporter:
    def __init__(
        self,
        repository: Repository,
        watcher: Watcher,
        loop: Loop,
        unreported: Collection[str],
        remember: Callable[[Touch], None],
    ) -> None:
        """Files with a name in `unreported` are passed over, since only their final content can decide about them."""
        self._repository, self._watcher, self._loop = repository, watcher, loop
        self._unreported, self._remember = unreported, remember
        self._reported = 0
        self._is_due = False
        loop.in_batches(watcher.fileno(), self._drain, _BATCH_SECONDS)

    def _drain(self) -> None:
        self._watcher.drain()
        if self._watcher.recent and not self._is_due and self._reported < _MAX_REPORTED:
            self._is_due = True
            batch, self._watcher.recent = self._watcher.recent, []
            self._loop.after(_REPORT_DELAY_SECONDS, lambda: self._report(batch))

    def _report(self, batch: list[str]) -> None:
        self._watcher.drain()
        with self._watcher.lock:
            touches, virtualenvs = dict(self._watcher.touches), self._watcher.virtualenvs()
        batch = [path for path in batch if path not in self._watcher.pardoned]
        recent = [touches[path] for path in batch if path in touches and name_of(path) not in self._unreported]
        with Tree(self._repository.path) as tree:
            facts = self._repository.facts(tree, {touch.path: touch.is_dir for touch in recent})
            paths = PathJudge(self._repository.rules, facts, virtualenvs)
            for finding in islice(judge_touches(paths, recent, touches), _MAX_REPORTED - self._reported):
                self._reported += 1
                self._remember(touches[str(finding.path)])
                self._repository.caller.notify(finding)
        self._is_due = False
        self._drain()
