"""Mounts as values, and the namespace work that bubblewrap does not do. That work must run in a forked helper."""

import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from msgspec import Struct

from sandboxrun.linux import libc

RUNTIME_FOLDER = "/run/sandboxrun"  # inside the sandbox, this folder holds everything that we add
MARKER = f"{RUNTIME_FOLDER}/inside"  # this file exists only inside a sandbox
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
NS_GET_USERNS = 0xB701
MS_NOSUID, MS_NODEV = 2, 4
MOUNT_ATTR_RDONLY = 1
FSPICK_CLOEXEC, FSCONFIG_CMD_RECONFIGURE = 1, 7
TCP_LISTEN = b"0A"  # as /proc/net/tcp prints it


class Bind(Struct, frozen=True, tag=True):
    source: str
    target: str
    writable: bool = False


class Link(Struct, frozen=True, tag=True):
    source: str  # the link's text
    target: str


class Tmpfs(Struct, frozen=True, tag="Scratch"):  # stored baselines have this tag
    """An empty, private folder that vanishes with the run."""

    target: str


class Text(Struct, frozen=True, tag=True):
    content: bytes
    target: str


class Overlay(Struct, frozen=True):
    """An overlay that is mounted on a host path in the run's own mount namespace. A `Bind` then shows it."""

    lower: tuple[str, ...]  # the topmost first
    upper: str
    work: str
    target: str


type Mount = Bind | Link | Tmpfs | Text


class TcpServer(Struct, frozen=True, order=True):
    """A listening socket."""

    port: int
    host: str  # an IPv4 address that is mapped into IPv6 is given as IPv4
    inode: int


def mounted_filesystems() -> dict[str, str]:
    """Return the filesystem type of each mount point."""
    with open("/proc/self/mounts", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {os.fsdecode(_unescaped(row[1])): os.fsdecode(row[2]) for row in rows}


def windows_folders() -> tuple[str, ...]:
    """Return the mount points of Windows folders under WSL: the drives, and the driver store under /usr."""
    if "microsoft" not in os.uname().release:
        return ()
    return tuple(point for point, kind in mounted_filesystems().items() if kind in ("9p", "drvfs", "virtiofs"))


def prepare_for_bwrap(overlays: Sequence[Overlay]) -> None:
    if overlays:
        with _stage("overlay"):
            enter_own_mounts()
            for overlay in overlays:
                _mount_overlay(overlay)
    if os.geteuid() == 0:
        with _stage("root needs a user namespace that keeps /dev read-only"):
            if not overlays:
                enter_own_mounts()
            # Root owns /dev/null, so even without capabilities it could chmod it for the whole host.
            attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
            libc.syscall("mount_setattr", libc.AT_FDCWD, b"/dev", 0, attributes, len(attributes))
    # A setuid bubblewrap then runs as a plain one. Otherwise root would own the network that we must listen in.
    libc.forbid_new_privileges()


def enter_own_mounts() -> None:
    """Enter new user and mount namespaces as the same user, so that this process can mount in private."""
    uid, gid = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def pick_mount(target: str) -> int:
    """Return a descriptor for `drop_cached_names`. It also works outside the namespace that has the mount."""
    return libc.syscall("fspick", libc.AT_FDCWD, os.fsencode(target), FSPICK_CLOEXEC)


def drop_cached_names(picked: int) -> None:
    """Make an overlay forget the names that nobody has open, so that it shows what its lower layer has now."""
    libc.syscall("fsconfig", picked, FSCONFIG_CMD_RECONFIGURE, None, None, 0)


def listen_inside(pid: int, ports: tuple[int, ...]) -> list[int]:
    """Return sockets that listen on the ports in a sandbox's network namespace, which has only a loopback."""
    _enter_network(pid)
    return [socket.create_server(("0.0.0.0", port), backlog=1024).detach() for port in ports]


def supply_sockets(pid: int, channel: socket.socket) -> None:
    """Answer each address family that arrives with a new socket of a sandbox's network, until the channel closes."""
    _enter_network(pid)
    channel.send(b"!")
    for fd in set(libc.open_descriptors()) - {channel.fileno()}:  # we would keep them open for the whole run
        with suppress(OSError):  # EBADF: the descriptor that read the list is closed
            os.close(fd)
    while request := channel.recv(1):
        try:
            with socket.socket(request[0]) as made:
                socket.send_fds(channel, [b"!"], [made.fileno()])
        except OSError:  # the kernel lacks this family
            channel.send(b"!")


def tcp_servers(process: int | str = "self") -> set[TcpServer]:
    """Return the sockets that listen in the network namespace of a process. This may run in any process."""
    found = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/{process}/net/{table}", "rb") as rows:
            for row in map(bytes.split, islice(rows, 1, None)):
                if row[3] != TCP_LISTEN:  # listeners come first
                    break
                words, port = row[1].split(b":")
                address = b"".join(struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                host = socket.inet_ntop(family, address).removeprefix("::ffff:")
                found.add(TcpServer(int(port, 16), host, int(row[9])))
    return found


def _enter_network(pid: int) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    os.setns(fcntl.ioctl(network, NS_GET_USERNS), os.CLONE_NEWUSER)
    os.setns(network, os.CLONE_NEWNET)


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.add_note(name)
        raise


def _mount_overlay(overlay: Overlay) -> None:
    """Mount an overlay as `volatile`, which saves a sync for each copy-up and one of the filesystem at the end."""

    def by_fd(folder: str) -> str:  # a real path could contain the commas and colons that separate options
        return f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"

    lower = ":".join(map(by_fd, overlay.lower))
    options = f"lowerdir={lower},upperdir={by_fd(overlay.upper)},workdir={by_fd(overlay.work)},userxattr,volatile"
    libc.call("mount", b"overlay", os.fsencode(overlay.target), b"overlay", MS_NOSUID | MS_NODEV, options.encode())
    if os.statvfs(overlay.target).f_flag & os.ST_RDONLY:
        raise OSError("the state folder cannot hold an upper layer")
    os.setxattr(overlay.upper, "user.sandboxrun", b"")  # the overlay needs user xattrs to mark replaced folders


def _unescaped(field: bytes) -> bytes:
    if b"\\" not in field:
        return field
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
