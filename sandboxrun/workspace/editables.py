"""Keeping uv from building the repository's own packages again, which takes the network.

uv records when a project's manifests last changed and when its `src` folder was created. A workspace has other times,
so a record that is true of the repository is rewritten to be true of the workspace.
"""

import os
from collections.abc import Iterator
from typing import Any
lazy from urllib.parse import unquote

import msgspec

from sandboxrun import log
from sandboxrun.fs.host import identity_of
from sandboxrun.fs.paths import is_within, join, relative_to
from sandboxrun.fs.tree import Tree
from sandboxrun.workspace.survey import Survey

RECORD, ORIGIN = "uv_cache.json", "direct_url.json"
_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")
_MAX_BYTES = 1 << 16


def local_installs(survey: Survey) -> Iterator[str]:
    """Yield the .dist-info folder of each package that uv has installed from a path or a URL."""
    for virtualenv in survey.virtualenvs:
        for python in survey.names(f"{virtualenv}/lib"):
            packages = f"{virtualenv}/lib/{python}/site-packages"
            for folder in (f"{packages}/{name}" for name in survey.names(packages) if name.endswith(".dist-info")):
                if {RECORD, ORIGIN}.issubset(survey.names(folder)) and not survey.is_hidden(f"{folder}/{RECORD}"):
                    yield folder


def updated_records(survey: Survey, files: str, *, is_copy: bool) -> Iterator[tuple[str, bytes, list[str]]]:
    """Yield the path and the new content of each record, and the folders that it names, which `files` then has."""
    with Tree(survey.repo) as repo, Tree(files) as workspace:
        for install in local_installs(survey):
            with log.best_effort(f"update {install}", OSError, ValueError, LookupError, TypeError, AttributeError):
                record, origin = (_read(repo, f"{install}/{name}") for name in (RECORD, ORIGIN))
                source = unquote(origin["url"].removeprefix("file://"))
                project = relative_to(source, survey.repo) if is_within(source, survey.repo) else None
                if project is None or project not in survey.folders:
                    continue
                if is_copy and record["timestamp"] == _last_change(repo, project):
                    record["timestamp"] = _last_change(workspace, project)
                folders = []
                for name, created in record.get("directories", {}).items():
                    folder = join(project, name)
                    is_shown = folder in survey.folders and not survey.is_hidden(folder)
                    if is_shown and created == _creation(f"{survey.repo}/{folder}"):
                        workspace.folder(folder, create=True)  # an overlay would create it at the first edit
                        record["directories"][name] = _creation(f"{files}/{folder}")
                        folders.append(folder)
                yield f"{install}/{RECORD}", msgspec.json.encode(record), folders


def _read(repo: Tree, path: str) -> Any:
    return msgspec.json.decode(repo.read(path, _MAX_BYTES) or b"")


def _last_change(tree: Tree, project: str) -> dict[str, int]:
    latest = max(status.st_ctime_ns for name in _MANIFESTS if (status := tree.stat(join(project, name))))
    return _as_time(*divmod(latest, 10**9))


def _creation(folder: str) -> dict[str, int] | int:
    """Return a folder's time of creation or, as uv does where there is none, its inode."""
    time = identity_of(folder).partition("-")[2]
    return _as_time(*map(int, time.split("."))) if time else os.stat(folder).st_ino


def _as_time(seconds: int, nanoseconds: int) -> dict[str, int]:
    return {"secs_since_epoch": seconds, "nanos_since_epoch": nanoseconds}
