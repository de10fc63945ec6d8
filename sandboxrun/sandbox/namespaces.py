"""Namespace work that bubblewrap does not do for us. What changes a namespace runs in a forked child."""

import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sandboxrun.fs import libc
from sandboxrun.fs.mounts import Overlay

_NEWNS, NEWUSER, _NEWNET = 0x20000, 0x10000000, 0x40000000
_NS_GET_USERNS = 0xB701
_MS_NOSUID_NODEV = 6
_MOUNT_SETATTR, _AT_FDCWD, _MOUNT_ATTR_RDONLY = 442, -100, 1
_PR_SET_NO_NEW_PRIVS = 38


def mounted_filesystems() -> dict[str, str]:
    """Mount point -> type."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {os.fsdecode(_unescaped(row[1])): os.fsdecode(row[2]) for row in rows}


def _unescaped(field: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field) if b"\\" in field else field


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
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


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
    libc.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, b"/dev", 0, attributes, len(attributes))


def listen_inside(pid: int, ports: tuple[int, ...]) -> list[int]:
    """Listening sockets in the network namespace of a sandbox, which has only a loopback."""
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    libc.call("setns", fcntl.ioctl(network, _NS_GET_USERNS), NEWUSER)
    libc.call("setns", network, _NEWNET)
    return [socket.create_server(("0.0.0.0", port), backlog=1024).detach() for port in ports]
