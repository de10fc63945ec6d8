"""Finding the runs of a repository again after its folder was moved or renamed."""

import os
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import Damaged, SandboxrunError
from sandboxrun.fs.durable import locked
from sandboxrun.fs.host import identity_of
from sandboxrun.fs.paths import relocated
from sandboxrun.fs.tree import remove
from sandboxrun.promotion.recover import recover
from sandboxrun.repo.state import Location
from sandboxrun.store.runs import list_runs


def follow_move(location: Location, environ: Mapping[str, str]) -> None:
    """If the repository has been moved or renamed, bring along the runs that were stored under its old path."""
    with log.best_effort("look for the repository's earlier path", OSError, SandboxrunError):
        if not (identity := identity_of(location.repo)) or not os.path.isdir(location.state):
            return
        link = f"{location.state}/paths/{identity}"
        old = os.readlink(link) if os.path.islink(link) else None
        if old and os.path.isdir(old) and (old == location.repo or identity_of(old) == identity):
            return
        if old and not _move_runs(Location(old, location.state), location, identity, environ):
            return
        os.makedirs(os.path.dirname(link), 0o700, exist_ok=True)
        remove(link)
        os.symlink(location.repo, link)


def _move_runs(old: Location, new: Location, identity: str, environ: Mapping[str, str]) -> bool:
    """Move the repository's runs, and tell whether all have moved. A run that is still live has to wait."""
    if not os.path.isdir(old.folder):
        return True
    is_complete, moves = True, {old.repo: new.repo}
    os.makedirs(f"{new.folder}/runs", 0o700, exist_ok=True)
    with locked(old.folder):
        if not os.path.exists(old.repo):
            recover(new.repo, old.folder, environ)
        for run in list_runs(old.state, old.folder):
            try:
                with suppress(Damaged, FileNotFoundError), locked(run.folder, wait=False):
                    start = run.load_start()
                    if start.identity == identity or not (start.identity or os.path.exists(old.repo)):
                        sources = tuple(replace(each, path=relocated(each.path, moves)) for each in start.sources)
                        env_file = start.env_file and relocated(start.env_file, moves)
                        run.save_start(replace(start, repo=new.repo, sources=sources, env_file=env_file), sync=True)
                        os.rename(run.folder, f"{new.folder}/runs/{os.path.basename(run.folder)}")
            except BlockingIOError:
                is_complete = False
    return is_complete
