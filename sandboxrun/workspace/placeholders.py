"""Files of settings in a workspace: showing them with placeholders, and putting the credentials back after an edit."""

import os
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.fs import durable
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.linux.libc import write_all
from sandboxrun.secrets.credentials import masked, unmasked
from sandboxrun.secrets.files import kind_of
from sandboxrun.workspace.survey import Survey

_MAX_BYTES = 1 << 20


def write_masked(source: Tree, path: str, parent: int, name: str, mode: int) -> None:
    """Copy a file under a new name, with a placeholder for each credential."""
    with opened(name, NEW_FILE, parent) as fd:
        write_all(fd, masked(path, source.read(path, _MAX_BYTES) or b""))
        os.fchmod(fd, mode)


def show_masked(survey: Survey, target: Tree) -> None:
    """Write each masked file into a copy, or into the top lower layer of an overlay."""
    with Tree(survey.repo) as repo:
        for path in survey.masked:
            with suppress(FileNotFoundError):  # the host has removed it since the survey
                status = repo.stat(path)
                write_masked(repo, path, *target.at(path, create=True), status.st_mode & 0o777 if status else 0o600)


def with_credentials(survey: Survey, files: Tree, change_set: ChangeSet) -> ChangeSet:
    """Put the credentials back into the masked files that the run wrote. One that ends as it began is no change."""
    changes = []
    with Tree(survey.repo) as repo:
        for change in change_set.changes:
            origin = change_set.origin_of(change.path) or change.path
            if not (
                origin in survey.masked
                and kind_of(change.path) == "settings"
                and change.after
                and change.kind == "file"
            ):
                changes.append(change)
                continue
            real, edited = repo.read(origin, _MAX_BYTES), files.read(change.path, _MAX_BYTES)
            if real is None or edited is None:
                changes.append(change)
                continue
            parent, name = files.at(change.path)
            durable.replace(name, content := unmasked(origin, real, edited), sync=False, dir_fd=parent)
            if content != real or not change.before or change.before.mode != change.after.mode:
                changes.append(replace(change, after=replace(change.after, size=len(content))))
    return replace(change_set, changes=tuple(changes))
