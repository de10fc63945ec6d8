"""The variables and the files of settings that toolchains are given."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
lazy import tomllib

lazy import tomli_w

from sandboxrun import log
from sandboxrun.fs.host import head, on_path
from sandboxrun.fs.paths import ancestors, relative_to
from sandboxrun.linux.mounts import Text
from sandboxrun.sandbox.home import Home, get_file, put_file
from sandboxrun.sandbox.job import Job
from sandboxrun.sandbox.toolchains.profile import Toolchain, expand, locate, matching
from sandboxrun.sandbox.toolchains.view import VisibleTools
from sandboxrun.workspace.survey import Survey
lazy from sandboxrun.secrets.credentials import masked

_MAX_BYTES = 1 << 20


def is_in_use(toolchain: Toolchain, job: Job, survey: Survey) -> bool:
    """Tell whether the run uses a toolchain. One that lists no programs or project files always counts as used."""
    if not (toolchain.programs or toolchain.project_files):
        return True
    names = {*survey.names(""), *survey.names(relative_to(job.cwd, survey.repo))}
    return not names.isdisjoint(toolchain.project_files) or any(
        name == os.path.basename(job.program) or any(on_path(name, job.environ)) for name in toolchain.programs
    )


def expanded(templates: Mapping[str, str], values: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, template in templates.items() if (text := expand(template, values)) is not None}


def toolchain_variables(
    toolchains: Iterable[Toolchain], environ: Mapping[str, str], values: Mapping[str, str]
) -> dict[str, str]:
    variables: dict[str, str] = {}
    for toolchain in toolchains:
        passed = (*toolchain.env.pass_, *toolchain.install_variables)
        variables |= expanded(toolchain.env.set, values) | {name: environ[name] for name in passed if environ.get(name)}
    variables.pop("SANDBOXRUN_LEDGER", None)  # whoever has the ledger can lift quotas and lockdown
    return variables


def with_options(
    toolchains: Iterable[Toolchain], home: Home, inside: dict[str, str], values: Mapping[str, str]
) -> dict[str, str]:
    """Return the command's variables, with the toolchains' options before those that the user has put in them."""
    result = dict(inside)
    for toolchain in toolchains:
        extras = {} if home.is_mounted else toolchain.landlock.prepend
        for name, options in (*toolchain.env.prepend.items(), *extras.items()):
            result[name] = " ".join(filter(None, [*(expand(option, values) for option in options), result.get(name)]))
    return result


def write_settings(view: VisibleTools, job: Job, survey: Survey, home: Home, values: Mapping[str, str]) -> None:
    files: dict[str, str] = {}
    for toolchain in view.toolchains:
        if (toolchain.files or toolchain.settings) and is_in_use(toolchain, job, survey):
            files |= expanded(toolchain.files, values) | dict(_copied_settings(toolchain, view, job.environ))
        if not home.is_mounted:
            files |= expanded(toolchain.landlock.files, values)
    for place, text in files.items():
        if get_file(home.folder, place) != (content := os.fsencode(text)):
            put_file(home.folder, place, content)


def emptied_settings(toolchains: Iterable[Toolchain], workspace: str) -> Iterator[Text]:
    """Yield an empty file for each of the host's that a tool would find above the workspace, and fail to open."""
    names = [name for toolchain in toolchains for name in toolchain.landlock.empty_above]
    for folder in ancestors(os.path.realpath(workspace)):
        yield from (Text(b"", path) for path in matching(folder, names))


def _copied_settings(toolchain: Toolchain, view: VisibleTools, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for pattern, keys in toolchain.settings.items():
        for place, path in locate(toolchain, pattern, view.home, environ):
            if not view.is_off_limits(os.path.realpath(path)):
                with log.best_effort(f"copy the settings in {path}", ValueError):
                    kept = _only(tomllib.loads(head(path, _MAX_BYTES).decode()), keys)
                    yield place, masked(place, tomli_w.dumps(kept).encode()).decode()


def _only(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return the part of a table that the dotted keys name."""
    kept: dict[str, Any] = {}
    for name, value in table.items():
        inner = [key.removeprefix(f"{name}.") for key in keys if key.startswith(f"{name}.")]
        if name in keys:
            kept[name] = value
        elif inner and isinstance(value, dict):
            kept[name] = _only(value, inner)
    return kept
