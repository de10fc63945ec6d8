"""What goes into an agent's home: the profile's settings, and the user's own instructions and skills."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from sandboxrun import log
from sandboxrun.agents.endpoints import HomeSettings
from sandboxrun.agents.formats import dump_settings, merged, parse_settings
from sandboxrun.agents.profile import expand
from sandboxrun.fs.paths import is_within, is_within_any
from sandboxrun.judge import builtin
from sandboxrun.linux.mounts import Bind, Link, Mount, Text, Tmpfs
from sandboxrun.sandbox.home import get_file, put_file
from sandboxrun.secrets.files import is_secret_name, is_suspect_name


class SharingBounds(Struct, frozen=True):
    """The real paths on the host that limit which of the user's files may be shared with an agent."""

    home: str
    repo: str
    state: str

    def may_show(self, real: str) -> bool:
        names = real.split("/")
        is_secret = any(map(is_secret_name, names)) or is_within(real, self.state)
        is_private = real == "/" or is_within(self.home, real) or is_within_any(real, "/proc", "/dev")
        return (os.path.isfile(real) or os.path.isdir(real)) and not (is_secret or is_private)


def write_settings(home: str, files: HomeSettings, values: Mapping[str, str], *, joins_lists: bool = False) -> None:
    for path, settings in files.items():
        put_file(home, path, updated(path, get_file(home, path), expand(settings, values), joins_lists=joins_lists))


def updated(path: str, present: bytes | None, wanted: dict[str, Any], *, joins_lists: bool = False) -> bytes:
    """Return the file's content with the wanted settings in it. A file that cannot be parsed starts afresh."""
    return edited(path, present, lambda settings: merged(settings, wanted, joins_lists))


def without(path: str, present: bytes, unwanted: dict[str, Any]) -> bytes:
    """Return the file's content less each of these settings that still has the given value."""
    return edited(path, present, lambda settings: _subtracted(settings, unwanted))


def edited(path: str, present: bytes | None, edit: Callable[[Any], Any]) -> bytes:
    with log.best_effort(f"read the settings in {path}", ValueError, RecursionError):
        return dump_settings(path, edit(parse_settings(path, present) if present else {}))
    return dump_settings(path, edit({}))


def system_settings(*layers: HomeSettings) -> Iterator[Text]:
    """Yield mounts for the settings below /etc. A folder that the host has is its administrator's, and is left out."""
    files: HomeSettings = {}
    for layer in layers:
        files = merged(files, expand(layer, {}))
    for path, settings in files.items():
        if not os.path.lexists(f"/etc/{path.partition('/')[0]}"):
            yield Text(dump_settings(path, settings), f"/etc/{path}")


def shared_mounts(path: str, target: str, bounds: SharingBounds, *, follow: bool = True) -> Iterator[Mount]:
    real = os.path.realpath(path)
    if is_within(real, bounds.repo):
        yield Link(real, target)  # the workspace shows it, under the policy
    elif bounds.may_show(real):
        yield Bind(real, target)
        yield from _masks(real, target)
        if follow and os.path.isdir(real):
            yield from _link_target_mounts(real, target, bounds)


def _subtracted(present: Any, unwanted: Any) -> Any:
    """Return what is left of the settings, which is an empty dictionary if nothing is."""
    if isinstance(present, list) and isinstance(unwanted, list):
        return [item for item in present if item not in unwanted] or {}
    if not (isinstance(present, dict) and isinstance(unwanted, dict)):
        return {} if present == unwanted else present
    left = {key: _subtracted(value, unwanted[key]) if key in unwanted else value for key, value in present.items()}
    return {key: value for key, value in left.items() if value != {} or key not in unwanted}


def _link_target_mounts(folder: str, target: str, bounds: SharingBounds) -> Iterator[Mount]:
    """Mount the targets of links to skills and commands, which often have their own checkout. Follow no other link."""
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        path = f"{folder}/{name}"
        is_instruction = os.path.isfile(f"{path}/SKILL.md") or os.path.realpath(path).endswith(".md")
        if os.path.islink(path) and is_instruction:
            leads_to = os.path.normpath(os.path.join(target, os.readlink(path)))
            if not (is_within(leads_to, target) or is_within(leads_to, bounds.repo)):
                yield from shared_mounts(path, leads_to, bounds, follow=False)


def _masks(real: str, target: str) -> Iterator[Mount]:
    """Yield mounts that hide the secret and special files in a shared folder."""
    for folder, folders, files in os.walk(real):
        for name in (*folders, *files):
            path = f"{folder}/{name}"
            if not os.path.islink(path) and _is_private(path, name):
                inside = target + path.removeprefix(real)
                yield Tmpfs(inside) if name in folders else Bind("/dev/null", inside)
        folders[:] = [
            name for name in folders if name not in builtin.LITTER and not _is_private(f"{folder}/{name}", name)
        ]


def _is_private(path: str, name: str) -> bool:
    is_special = not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or name == ".git" or is_secret_name(name) or is_suspect_name(name)
