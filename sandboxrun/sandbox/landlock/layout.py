"""The translation of a plan's mounts for Landlock: rights on host paths, and links where the mounts would be."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.paths import is_within, relocated
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.linux.landlock import DEVICE, OUTPUT, READ, READ_DIR, WRITE
from sandboxrun.linux.libc import closing_fd, write_all
from sandboxrun.linux.mounts import RUNTIME_FOLDER, Bind, Link, Mount, Text, Tmpfs
from sandboxrun.repo.state import home_folder
from sandboxrun.sandbox.backends import HostView, SandboxPlan
from sandboxrun.sandbox.root import TEMPORARY

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # tty is the command's own pty, or nothing
_PROC_FILES = ("cpuinfo", "meminfo", "stat", "uptime", "loadavg", "version", "filesystems", "sys/vm", "sys/fs")
# Git asks whether these files exist before it opens them, and gives up if it then cannot.
_WITHOUT_ETC = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}


def lay_out(plan: SandboxPlan, host: HostView, temporary: str, shared_memory: str) -> SandboxPlan:
    """Create the links and files that replace mounts, and return the plan with the paths the command will use."""
    home, own, user_home = plan.environment["HOME"], host.moves[RUNTIME_FOLDER], home_folder(host.environ)
    os.mkdir(own, 0o700)
    for mount in plan.mounts:
        target = relocated(mount.target, host.moves)
        if isinstance(mount, Bind) and is_within(target, user_home) and not target.startswith((home, own)):
            target = target if mount.writable else home + target.removeprefix(user_home)  # such as ~/.rustup
        for top in (own, home):
            if target.startswith(top + "/") and not _is_mask(mount):
                with suppress(NotADirectoryError), Tree(top) as tree:  # a link further up already shows it
                    _emulate_mount(mount, *tree.at(target[len(top) + 1 :], create=True), is_read_only=top == own)
    moves = host.moves | {TEMPORARY: temporary}
    environment = {name: relocated(value, moves) for name, value in plan.environment.items()}
    environment.setdefault("XDG_RUNTIME_DIR", temporary)  # without it, pnpm keeps its locks in /tmp, which is closed
    return replace(
        plan,
        cwd=relocated(plan.cwd, host.moves),
        environment=environment | _WITHOUT_ETC | {"TMPDIR": temporary},
        mounts=(*plan.mounts, *(Bind(folder, folder, True) for folder in (temporary, shared_memory)), Bind(own, own)),
    )


def access(plan: SandboxPlan, host: HostView) -> dict[str, int]:
    binds = [mount for mount in plan.mounts if isinstance(mount, Bind) and not _is_mask(mount)]
    masks = [mount.target for mount in plan.mounts if _is_mask(mount)]
    rights = {f"/dev/{name}": DEVICE for name in _DEVICES}
    rights |= {f"/proc/{name}": READ for name in _PROC_FILES}
    rights |= {path: READ for path in texts(plan) if path.startswith("/etc/") and os.path.exists(path)}
    for bind in binds:
        source = os.path.realpath(bind.source)
        masked = (source + mask.removeprefix(bind.target) for mask in masks if mask.startswith(bind.target + "/"))
        denied = {*masked, host.location.repo, host.location.state}
        rights |= {source: WRITE} if bind.writable else dict(_readable(source, denied))
    for number, fd in enumerate(plan.streams):  # so that /dev/stdout can be opened
        rights[f"/proc/self/fd/{fd}"] = rights.get(f"/proc/self/fd/{fd}", 0) | (OUTPUT if number else READ)
    return rights


def texts(plan: SandboxPlan) -> dict[str, bytes]:
    return {mount.target: mount.content for mount in plan.mounts if isinstance(mount, Text)}


def _emulate_mount(mount: Mount, parent: int, name: str, *, is_read_only: bool) -> None:
    remove(name, parent)
    if is_read_only and isinstance(mount, Bind):
        # A hard link survives the host deleting the file, as when git repacks. Folders cannot be linked.
        with suppress(OSError):
            os.link(mount.source, name, dst_dir_fd=parent)
            return
    if isinstance(mount, Text):
        with closing_fd(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)) as fd:
            write_all(fd, mount.content)
    elif isinstance(mount, Bind | Link):
        os.symlink(mount.source, name, dir_fd=parent)


def _is_mask(mount: Mount) -> bool:
    return isinstance(mount, Tmpfs) or (isinstance(mount, Bind) and mount.source == "/dev/null")


def _readable(path: str, denied: set[str]) -> Iterator[tuple[str, int]]:
    """Yield read rights for a path. A right covers a whole tree, so grant entry by entry around denied paths."""
    below = {each for each in denied if each.startswith(path + "/")}
    if not below:
        yield path, READ
        return
    if not any(map(os.path.isdir, below)):
        yield path, READ_DIR
    with log.best_effort(f"list {path}"), os.scandir(path) as entries:
        for entry in entries:
            if entry.path not in below and not entry.is_symlink():
                yield from _readable(entry.path, below)
