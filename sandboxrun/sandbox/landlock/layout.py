"""The same plan that bubblewrap gets, with no mounts: rights on host paths, and links where a mount would be."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun.fs.paths import is_within, relocated
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.linux.landlock import DEVICE, LIST, OUTPUT, READ, WRITE
from sandboxrun.linux.libc import write_all
from sandboxrun.linux.mounts import OWN, Bind, Link, Mount, Scratch, Text
from sandboxrun.repo.state import home_folder
from sandboxrun.sandbox.backends import HostView, SandboxPlan

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # tty is the command's own pty, or nothing
_MACHINE_FACTS = ("cpuinfo", "meminfo", "stat", "uptime", "loadavg", "version", "filesystems", "sys/vm", "sys/fs")
# Git asks whether these files exist before it opens them, and gives up if it then cannot.
_WITHOUT_ETC = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}


def lay_out(plan: SandboxPlan, host: HostView, temporary: str, shared_memory: str) -> SandboxPlan:
    """Makes the links and files. Returns the plan by the paths that the command will use."""
    home, own, user_home = plan.environment["HOME"], host.moves[OWN], home_folder(host.environ)
    os.mkdir(own, 0o700)
    for mount in plan.mounts:
        place = relocated(mount.target, host.moves)
        if isinstance(mount, Bind) and is_within(place, user_home) and not place.startswith((home, own)):
            place = place if mount.writable else home + place.removeprefix(user_home)  # such as ~/.rustup
        for top in (own, home):
            if place.startswith(top + "/") and not _is_cover(mount):
                with suppress(NotADirectoryError), Tree(top) as tree:  # a link further up already shows it
                    _put(mount, *tree.at(place[len(top) + 1 :], create=True), is_read_only=top == own)
    environment = {name: relocated(value, host.moves) for name, value in plan.environment.items()}
    return replace(
        plan,
        cwd=relocated(plan.cwd, host.moves),
        environment=environment | _WITHOUT_ETC | {"TMPDIR": temporary},
        mounts=(*plan.mounts, *(Bind(folder, folder, True) for folder in (temporary, shared_memory)), Bind(own, own)),
    )


def _put(mount: Mount, parent: int, name: str, *, is_read_only: bool) -> None:
    remove(name, parent)
    if is_read_only and isinstance(mount, Bind):
        with suppress(OSError):  # a file then outlasts the host's deleting it, as when git repacks
            return os.link(mount.source, name, dst_dir_fd=parent)
    if isinstance(mount, Text):
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        write_all(fd, mount.content)
        os.close(fd)
    elif isinstance(mount, Bind | Link):
        os.symlink(mount.source, name, dir_fd=parent)
    return None


def _is_cover(mount: Mount) -> bool:
    return isinstance(mount, Scratch) or (isinstance(mount, Bind) and mount.source == "/dev/null")


def access(plan: SandboxPlan, host: HostView) -> dict[str, int]:
    binds = [mount for mount in plan.mounts if isinstance(mount, Bind) and not _is_cover(mount)]
    covers = [mount.target for mount in plan.mounts if _is_cover(mount)]
    rights = {f"/dev/{name}": DEVICE for name in _DEVICES} | {f"/proc/{name}": READ for name in _MACHINE_FACTS}
    rights |= {m.target: READ for m in plan.mounts if isinstance(m, Text) and m.target.startswith("/etc/")}
    for bind in binds:
        source = os.path.realpath(bind.source)
        covered = (source + cover.removeprefix(bind.target) for cover in covers if cover.startswith(bind.target + "/"))
        rights |= (
            {source: WRITE}
            if bind.writable
            else dict(_readable(source, {*covered, host.location.repo, host.location.state}))
        )
    for number, fd in enumerate(plan.streams):  # so that /dev/stdout can be opened
        rights[f"/proc/self/fd/{fd}"] = rights.get(f"/proc/self/fd/{fd}", 0) | (OUTPUT if number else READ)
    return rights


def _readable(path: str, closed: set[str]) -> Iterator[tuple[str, int]]:
    """A right on a folder reaches all in it. So a folder that holds something closed is granted entry by entry."""
    below = {each for each in closed if each.startswith(path + "/")}
    if not below:
        yield path, READ
        return
    if not any(map(os.path.isdir, below)):
        yield path, LIST
    with suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            if entry.path not in below and not entry.is_symlink():
                yield from _readable(entry.path, below)
