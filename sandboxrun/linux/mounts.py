"""Mounts as values, and the work on namespaces that bubblewrap does not do for us.

Whatever changes a namespace must run in a forked helper.
"""

import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from sandboxrun.linux import libc

OWN = "/run/sandboxrun"  # inside the sandbox, this folder holds everything that we add
MARKER = f"{OWN}/inside"  # this file exists only inside a sandbox
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_NEWNS, NEWUSER, _NEWNET = 0x20000, 0x10000000, 0x40000000
_NS_GET_USERNS = 0xB701
_MS_NOSUID_NODEV = 6
_MOUNT_ATTR_RDONLY = 1


class Bind(Struct, frozen=True, tag=True):
    source: str
    target: str
    writable: bool = False


class Link(Struct, frozen=True, tag=True):
    source: str  # the link's text
    target: str


class Scratch(Struct, frozen=True, tag=True):
    """An empty, private folder that vanishes with the run."""

    target: str


class Text(Struct, frozen=True, tag=True):
    content: bytes
    target: str


class Overlay(Struct, frozen=True):
    """Mounted on a host path, in a namespace of the run's own, for a Bind to show."""

    lower: tuple[str, ...]  # the topmost first
    upper: str
    work: str
    target: str


Mount = Bind | Link | Scratch | Text


def mounted_filesystems() -> dict[str, str]:
    """Mount point -> type."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {os.fsdecode(_unescaped(row[1])): os.fsdecode(row[2]) for row in rows}


def _unescaped(field: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field) if b"\\" in field else field


def windows_folders() -> tuple[str, ...]:
    """Drives, wherever they are mounted, and the driver store under /usr."""
    if "microsoft" not in os.uname().release:
        return ()
    return tuple(point for point, kind in mounted_filesystems().items() if kind in ("9p", "drvfs", "virtiofs"))


def prepare_for_bwrap(overlays: Sequence[Overlay]) -> None:
    if overlays:
        with _stage("overlay"):
            enter_own_mounts()
            for overlay in overlays:
                mount_overlay(overlay)
    if os.geteuid() == 0:
        with _stage("root needs a user namespace that keeps /dev read-only"):
            if not overlays:
                enter_own_mounts()
            protect_devices()
    # A setuid bubblewrap then runs as a plain one. Otherwise root would own the network that we must listen in.
    libc.forbid_new_privileges()


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.add_note(name)
        raise


def enter_own_mounts() -> None:
    """Become able to mount, as the same user, where nobody else sees it."""
    uid, gid = os.geteuid(), os.getegid()
    libc.call("unshare", NEWUSER | _NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def mount_overlay(overlay: Overlay) -> None:
    """`volatile` spares a sync for each copied-up file, and one of the whole filesystem at the end."""

    def handle(folder: str) -> str:  # a path could hold the commas and colons that the options are split at
        return f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"

    lower = ":".join(map(handle, overlay.lower))
    options = f"lowerdir={lower},upperdir={handle(overlay.upper)},workdir={handle(overlay.work)},userxattr,volatile"
    libc.call("mount", b"overlay", os.fsencode(overlay.target), b"overlay", _MS_NOSUID_NODEV, options.encode())
    if os.statvfs(overlay.target).f_flag & os.ST_RDONLY:
        raise OSError("the state folder cannot hold an upper layer")
    os.setxattr(overlay.upper, "user.sandboxrun", b"")  # without user attributes, replaced folders go unmarked


def protect_devices() -> None:
    """Root owns /dev/null, and with no capability could still chmod it for the whole host."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    libc.syscall("mount_setattr", libc.AT_FDCWD, b"/dev", 0, attributes, len(attributes))


def listen_inside(pid: int, ports: tuple[int, ...]) -> list[int]:
    """Listening sockets in the network namespace of a sandbox, which has only a loopback."""
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    libc.call("setns", fcntl.ioctl(network, _NS_GET_USERNS), NEWUSER)
    libc.call("setns", network, _NEWNET)
    return [socket.create_server(("0.0.0.0", port), backlog=1024).detach() for port in ports]
