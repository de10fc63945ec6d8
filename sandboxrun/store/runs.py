"""Each run's folder: how it started, its report, and the files that it keeps."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun.fs import stored
from sandboxrun.fs.durable import Barrier, sync_folder
from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.policy.load import Source
from sandboxrun.store.report import Report


class Start(Struct, frozen=True):
    """All that judging the run again needs to know of its beginning."""

    repo: str
    argv: tuple[str, ...]
    sources: tuple[Source, ...]
    droppings: tuple[str, ...]


class Run(Struct, frozen=True):
    folder: str  # named by start time and id, so that a plain listing gives the order

    @property
    def id(self) -> str:
        return self.folder.rpartition("-")[2]

    @property
    def started(self) -> float:
        return int(os.path.basename(self.folder).partition("-")[0]) / 1e9

    @property
    def repo_folder(self) -> str:
        return os.path.dirname(os.path.dirname(self.folder))

    @property
    def state(self) -> str:
        return os.path.dirname(os.path.dirname(self.repo_folder))

    @property
    def files(self) -> str:
        return f"{self.folder}/files"

    @property
    def scratch(self) -> str:
        """Holds what is of no use once the run is settled."""
        return f"{self.folder}/scratch"

    @property
    def listing(self) -> str:
        return f"{self.scratch}/listing"

    @property
    def baseline(self) -> str:
        return f"{self.scratch}/baseline.json"

    def has_begun(self) -> bool:
        """Whether the command was let start. It is so until the run is tidied."""
        return os.path.exists(self.baseline)

    def save_report(self, report: Report) -> None:
        stored.save(f"{self.folder}/report.json", report, sync=bool(report.changes or report.discarded))

    def save_changes(self, change_set: ChangeSet) -> None:
        """From here on the run can be applied, also after a power loss."""
        stored.save(f"{self.folder}/changes.json", change_set)
        with Tree(self.folder) as folder, Barrier() as barrier:
            barrier.file(folder, "start.json")
        sync_folder(os.path.dirname(self.folder))


def new_id() -> str:
    return os.urandom(5).hex()


@contextmanager
def create_run(repo_folder: str, run_id: str, start: Start) -> Iterator[Run]:
    """The run counts as live for as long as this is held."""
    run = Run(f"{repo_folder}/runs/{time.time_ns():020}-{run_id}")
    os.makedirs(run.scratch, 0o700)
    with locked(run.folder):
        stored.save(f"{run.folder}/start.json", start, sync=False)
        yield run
