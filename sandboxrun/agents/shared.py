"""The user's own instruction files and skills: read-only, without the secrets in them or what lies beside them."""

import os
from collections.abc import Iterator

from msgspec import Struct

from sandboxrun.fs.mounts import Bind, Link, Mount, Scratch
from sandboxrun.policy import builtin
from sandboxrun.policy.patterns import is_within


class Bounds(Struct, frozen=True):
    """Real paths on the host."""

    home: str
    repo: str
    state: str

    def may_show(self, real: str) -> bool:
        names = real.split("/")
        is_secret = any(map(builtin.is_secret_name, names)) or is_within(real, self.state)
        is_private = real == "/" or is_within(self.home, real) or any(is_within(real, f) for f in ("/proc", "/dev"))
        return (os.path.isfile(real) or os.path.isdir(real)) and not (is_secret or is_private)


def shared_mounts(path: str, target: str, bounds: Bounds, *, follow: bool = True) -> Iterator[Mount]:
    real = os.path.realpath(path)
    if is_within(real, bounds.repo):
        yield Link(real, target)  # the workspace shows it, under the policy
    elif bounds.may_show(real):
        yield Bind(real, target)
        yield from _covers(real, target)
        if follow and os.path.isdir(real):
            yield from _linked(real, target, bounds)


def _linked(folder: str, target: str, bounds: Bounds) -> Iterator[Mount]:
    """Skills and commands are often links into a checkout of their own. No other link is followed."""
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        path = f"{folder}/{name}"
        is_instruction = os.path.isfile(f"{path}/SKILL.md") or os.path.realpath(path).endswith(".md")
        if os.path.islink(path) and is_instruction:
            leads_to = os.path.normpath(os.path.join(target, os.readlink(path)))
            if not (is_within(leads_to, target) or is_within(leads_to, bounds.repo)):
                yield from shared_mounts(path, leads_to, bounds, follow=False)


def _covers(real: str, target: str) -> Iterator[Mount]:
    for folder, folders, files in os.walk(real):
        for name in (*folders, *files):
            path = f"{folder}/{name}"
            if not os.path.islink(path) and _is_private(path, name):
                inside = target + path.removeprefix(real)
                yield Scratch(inside) if name in folders else Bind("/dev/null", inside)
        folders[:] = [
            name for name in folders if name not in builtin.LITTER and not _is_private(f"{folder}/{name}", name)
        ]


def _is_private(path: str, name: str) -> bool:
    is_special = not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or name == ".git" or builtin.is_secret_name(name) or builtin.is_suspect_name(name)
