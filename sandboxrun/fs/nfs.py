"""What differs on NFS: locks, ACLs, and files that were deleted while they were open."""

import ctypes
import fcntl
import hashlib
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import Tree, opened, remove
from sandboxrun.linux import libc

_MAGIC, _STATFS_SIZE = 0x6969, 120
_LOCKS = "nfs-folder-locks"
REMNANT = ".nfs"
_DELETED = ".sandboxrun-deleted"
ACL, _INHERIT_ONLY = "system.nfs4_acl", 8
_MODE_CLASSES = (b"OWNER@", b"GROUP@", b"EVERYONE@")


def is_nfs(fd: int) -> bool:
    status = ctypes.create_string_buffer(_STATFS_SIZE)
    libc.call("fstatfs", fd, status)
    return bool(struct.unpack_from("l", status)[0] == _MAGIC)


def holds(folder: str) -> bool:
    """Tell whether a folder is on NFS."""
    with opened(folder, os.O_PATH) as fd:
        return is_nfs(fd)


def is_remnant(folder: int, name: str) -> bool:
    """Tell whether this is the name that NFS gives a deleted file until the last program has closed it."""
    return name.startswith(REMNANT) and re.fullmatch(r"\.nfs[0-9a-f]{24}", name) is not None and is_nfs(folder)


def delete_files(tree: Tree, top: str, through: str = "") -> None:
    """On NFS, delete the files below `top` after moving each to the folder `through`.

    NFS leaves a `.nfs` file in place of a deleted file that is still open, and its folder could then not be removed.
    """
    with opened(".", os.O_PATH, tree.folder(through)) as outer:
        pending = [top] if is_nfs(outer) else []
        for path in pending:
            with suppress(OSError):  # this only prepares for `remove`, which reports what is wrong
                if tree.is_folder(path):
                    pending += [f"{path}/{name}" for name in tree.names(path)]
                else:
                    parent, name = tree.at(path)
                    os.rename(name, _DELETED, src_dir_fd=parent, dst_dir_fd=outer)
                    os.unlink(_DELETED, dir_fd=outer)
        if pending:
            remove(_DELETED, outer)  # a crash may have left it


def clear_acl(path: str) -> None:
    """Reduce an NFS 4 ACL, which cannot be removed, to the entries that stand for the mode."""
    acl, at, kept = os.getxattr(path, ACL, follow_symlinks=False), 4, []
    while at < len(acl):
        _, flags, _, size = struct.unpack_from(">4I", acl, at)
        end = at + 16 + size + -size % 4
        if acl[at + 16 : at + 16 + size] in _MODE_CLASSES and not flags & _INHERIT_ONLY:
            kept.append(acl[at:end])
        at = end
    if (plain := struct.pack(">I", len(kept)) + b"".join(kept)) != acl:
        os.setxattr(path, ACL, plain, follow_symlinks=False)


def share_folder_locks(top: str) -> None:
    """Make the locks on all folders below this one hold on other machines too."""
    if holds(top):
        os.close(os.open(f"{top}/{_LOCKS}", os.O_RDWR | os.O_CREAT, 0o600))


@contextmanager
def locked_on_server(folder: str, *, wait: bool) -> Iterator[None]:
    """Lock a byte that stands for the folder. NFS keeps a lock on the folder itself on this machine."""
    folder = os.path.realpath(folder)
    top = next((each for each in (folder, *ancestors(folder)) if os.path.exists(f"{each}/{_LOCKS}")), None)
    if top is None:
        yield
        return
    offset = int.from_bytes(hashlib.sha256(os.fsencode(folder.removeprefix(top))).digest()[:7])

    def request(kind: int) -> bytes:
        return struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0)

    with opened(f"{top}/{_LOCKS}", os.O_RDWR) as fd:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request(fcntl.F_WRLCK))
        try:
            os.close(os.open(folder, os.O_RDONLY))  # this drops the names that were cached while another held the lock
            yield
        finally:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, request(fcntl.F_UNLCK))
