"""Namespace work that bubblewrap does not do for us. Each function here runs in a forked child."""

import fcntl
import os
import socket
import struct

from sandboxrun.fs import libc
from sandboxrun.fs.mounts import Overlay

_NEWNS, _NEWUSER, _NEWNET = 0x20000, 0x10000000, 0x40000000
_NS_GET_USERNS = 0xB701
_MS_NOSUID_NODEV = 6
_MOUNT_SETATTR, _AT_FDCWD, _MOUNT_ATTR_RDONLY = 442, -100, 1


def enter_own_mounts() -> None:
    """Become able to mount, as the same user, where nobody else sees it."""
    uid, gid = os.geteuid(), os.getegid()
    libc.call("unshare", _NEWUSER | _NEWNS)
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
    libc.call("setns", fcntl.ioctl(network, _NS_GET_USERNS), _NEWUSER)
    libc.call("setns", network, _NEWNET)
    return [socket.create_server(("0.0.0.0", port), backlog=1024).detach() for port in ports]
