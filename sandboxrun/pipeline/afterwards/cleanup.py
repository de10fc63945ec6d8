"""`drop` and `gc`."""

import os
from contextlib import suppress

from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import remove
from sandboxrun.pipeline.afterwards.kept import hold_run, own_folder
from sandboxrun.pipeline.afterwards.retention import Freed, clear_leftovers, sweep
from sandboxrun.pipeline.auditing.trail import append_deed
from sandboxrun.pipeline.recovery import recover_first
from sandboxrun.pipeline.request import Caller
from sandboxrun.promotion.site import needs_recovery
from sandboxrun.store.state import repository_folders


def drop(caller: Caller, reference: str) -> str:
    """Delete a run with all that it keeps. Returns its id."""
    with hold_run(caller, reference) as run, locked(run.repo_folder):
        if needs_recovery(run.repo_folder):
            recover_first(caller, run.load_start().repo, run.repo_folder)
        fields = {"event": "drop", "run": run.id, "uid": os.getuid(), "repo": None}
        with suppress(SandboxrunError, FileNotFoundError):  # a damaged run can be dropped too
            fields["repo"] = run.load_start().repo
        append_deed(caller, run.state, fields)
        remove(trash := f"{run.repo_folder}/trash")
        os.rename(run.folder, trash)  # so that a crash leaves no half of a run
        remove(trash)
        return run.id


def collect_garbage(caller: Caller, max_age: float, max_bytes: int) -> Freed:
    state, _ = own_folder(caller)
    freed = Freed()
    for folder in repository_folders(state):
        clear_leftovers(state, folder, freed)
        sweep(state, folder, freed, max_age, max_bytes)
    return freed
