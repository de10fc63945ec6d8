"""The settings of the user's git that name programs, and keeping our own git from those that a run could write."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from sandboxrun.repo.commands import is_known_filter, is_writable_by_runs, may_run_repository_code, scripts_of

_COMMAND_ENDINGS = (
    ".clean", ".smudge", ".process", ".command", ".cmd", ".textconv", ".driver", ".external", ".helper", ".program",
    ".fsmonitor", ".editor", ".pager", ".sshcommand", ".askpass", ".gitproxy", ".difffilter", ".defaultkeycommand",
    ".alternaterefscommand", ".uploadpack", ".receivepack", ".packobjectshook", ".tocmd", ".cccmd",
)  # fmt: skip
_COMMAND_SECTIONS = ("alias.", "pager.", "difftool.", "mergetool.", "lfs.customtransfer.")
_FILTER_STEPS = ("clean", "smudge", "process")


class Setting(Struct, frozen=True, gc=False):
    key: str
    value: str
    file: str


def named_scripts(settings: Iterable[Setting], root: str, home: str) -> Iterator[str]:
    """Yield the path of each script that the user's git may run, whether or not it exists yet."""
    for each in settings:
        is_command = each.key.endswith(_COMMAND_ENDINGS) or each.key.startswith(_COMMAND_SECTIONS)
        is_bare_program = " " not in each.value and "/" not in each.value
        if is_command and not is_bare_program and not is_known_filter(each.value):
            scripts = scripts_of(each.value.removeprefix("!"), home)
            paths = {os.path.join(root, script) for script in scripts}
            if each.key.startswith("filter."):  # such as the file of `sed -f`
                paths.update(filter(os.path.isfile, (os.path.join(root, w.strip("'\"")) for w in each.value.split())))
            yield from (path for path in paths if not os.path.isdir(path))


def unsafe_filters(settings: Iterable[Setting], root: str, repo: str, environ: Mapping[str, str]) -> set[str]:
    """Return the keys of the filter commands that a run could have written, or whose programs it could have."""
    home, search_path, keys = environ.get("HOME", ""), environ.get("PATH", ""), set[str]()
    for each in {each.key: each for each in settings}.values():
        is_filter = each.key.startswith("filter.") and each.key.rpartition(".")[2] in _FILTER_STEPS
        is_lfs_helper = re.fullmatch(r"lfs\.(extension\..*\.(clean|smudge)|customtransfer\..*\.(path|args))", each.key)
        if not (each.value and (is_filter or is_lfs_helper)):
            continue
        is_planted = is_writable_by_runs(os.path.join(root, each.file), repo) and not is_known_filter(each.value)
        if is_planted or may_run_repository_code(each.value, root, repo, home, search_path):
            keys.update([each.key] if is_filter else (f"filter.lfs.{step}" for step in _FILTER_STEPS))
    return keys


def overrides(settings: Iterable[Setting], filters: Iterable[str]) -> dict[str, str]:
    """Return the settings that switch off these filter commands, and every hook that is defined by a setting."""
    found: dict[str, str] = {}
    for key in filters:
        found |= {key: "", f"{key.rpartition('.')[0]}.required": "false"}
    for each in settings:
        if each.key.startswith("hook.") and (hook := each.key.rpartition(".")[0]) != "hook":
            found |= {f"{hook}.enabled": "false", f"{hook}.event": ""}
    return found


def as_variables(*settings: tuple[str, str]) -> dict[str, str]:
    """Return the environment variables that give git these keys and values. A key may stand more than once."""
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def trusted_search_path(search_path: str, repo: str) -> str:
    """Return a PATH without the folders in which a run could have put a program."""
    folders = [each for each in search_path.split(":") if os.path.isabs(each) and not is_writable_by_runs(each, repo)]
    return ":".join(folders) or os.defpath
