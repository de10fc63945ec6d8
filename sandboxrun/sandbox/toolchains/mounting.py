"""The mounts that show the host's tools and caches.

A read-only bind leaves the host's sockets and FIFOs usable. An overlay does not, and it can also hide entries and
absorb a cache's writes. So we use one wherever we can: over the whole home, of which only parts are then bound.
"""

import os
import stat
from collections.abc import Iterable, Iterator

from sandboxrun import log
from sandboxrun.fs.host import names_in
from sandboxrun.fs.paths import ancestors, is_within, mount_point_of, outermost
from sandboxrun.linux.mounts import Bind, Link, Mount, Overlay, Tmpfs, mounted_filesystems
from sandboxrun.sandbox.root import masks
from sandboxrun.sandbox.toolchains.installs import NIX_STORE
from sandboxrun.sandbox.toolchains.view import VisibleTools, is_system

_LOWER_FILESYSTEMS = frozenset("ext2 ext3 ext4 xfs btrfs f2fs zfs tmpfs overlay squashfs erofs".split())  # noqa: SIM905


class Mounter:
    def __init__(self, view: VisibleTools, others: Iterable[str], scratch: str | None, *, has_mounts: bool) -> None:
        """Prepare to mount the view and the `others`. Overlays are made in `scratch`; None means they do not work."""
        self._view, self._scratch, self._has_mounts = view, scratch, has_mounts
        self._filesystems = mounted_filesystems() if scratch else {}
        self._hidden = _hidden_paths(view.hidden, view.shown.union(others))
        self.overlays: dict[str, Overlay] = {}  # by lower folder

    def read_only(self, real: str, target: str) -> Iterator[Mount]:
        if real == NIX_STORE or os.path.isfile(real):  # the store holds only files, folders and links
            yield Bind(real, target)
        elif source := self._through_overlay(real):
            yield Bind(source, target)
        else:
            yield from self._bind_entries(real, target)
        yield from masks([Bind(real, target)], [self._view.repo])

    def writable(self, real: str, target: str) -> Bind | None:
        """Return a writable mount of a cache, or None if its writes cannot be kept from the host."""
        steps = [real, *(folder for folder in ancestors(real) if is_within(folder, self._view.home))]
        is_ours = all((status.st_uid, status.st_gid) == (os.geteuid(), os.getegid()) for status in map(os.stat, steps))
        source = self._through_overlay(real) if is_ours else None
        return Bind(source, target, True) if source else None

    def _through_overlay(self, real: str) -> str | None:
        for lower in (self._view.home, real):
            if self._scratch and is_within(real, lower) and self._can_be_lower(lower):
                if lower not in self.overlays:
                    self.overlays[lower] = self._overlay(lower, f"{self._scratch}/host-{os.urandom(4).hex()}")
                return self.overlays[lower].target + real.removeprefix(lower)
        return None

    def _can_be_lower(self, folder: str) -> bool:
        if folder == "/" or any(point.startswith(folder + "/") for point in self._filesystems):
            return False
        point = mount_point_of(folder, self._filesystems)
        return self._filesystems.get(point) in _LOWER_FILESYSTEMS and os.access(folder, os.R_OK | os.X_OK)

    def _overlay(self, lower: str, folder: str) -> Overlay:
        """Prepare an overlay. Its whiteouts go in the upper layer, as a second lower one cannot lie in the first."""
        upper, work, target = (f"{folder}/{name}" for name in ("upper", "work", "view"))
        for path in (folder, upper, work, target):
            os.mkdir(path, 0o700)
        whiteout = f"{folder}/whiteout"
        os.mknod(whiteout, stat.S_IFCHR, 0)
        for path in self._hidden:
            parent = os.path.dirname(path)
            if is_within(parent, lower) and os.path.isdir(parent) and not os.path.islink(parent):
                os.makedirs(upper + parent.removeprefix(lower), exist_ok=True)
                os.link(whiteout, upper + path.removeprefix(lower))  # cheaper than an inode each
        return Overlay((lower,), upper, work, target)

    def _bind_entries(self, real: str, target: str) -> Iterator[Mount]:
        hidden = [path for path in self._hidden if path.startswith(real + "/")]
        if hidden and not self._has_mounts and all(map(os.path.isfile, hidden)):
            # Landlock could not list a folder that is shown entry by entry, and its masks outlast a file's replacement.
            yield Bind(real, target)
            yield from masks([Bind(real, target)], hidden)
            yield from self._mask_special_files(real, target)
        elif any(map(os.path.lexists, hidden)):
            for name in names_in(real):
                if (path := f"{real}/{name}") in self._hidden or path == self._view.repo:
                    continue
                if os.path.islink(path):
                    yield Link(os.readlink(path), f"{target}/{name}")
                else:
                    yield from self._bind_entries(path, f"{target}/{name}")
        elif os.path.isfile(real) or os.path.isdir(real):
            yield Bind(real, target)
            if not is_system(real):
                yield from self._mask_special_files(real, target)

    def _mask_special_files(self, real: str, target: str) -> Iterator[Mount]:
        """Yield mounts that hide each socket and FIFO, and each unlistable folder that could hold one."""
        pending = [real] if os.path.isdir(real) else []
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            pending += [] if entry.path in (self._view.repo, self._view.state) else [entry.path]
                        elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                            yield Bind("/dev/null", target + entry.path.removeprefix(real))
            except PermissionError:
                if os.access(folder, os.X_OK):
                    yield Tmpfs(target + folder.removeprefix(real))
            except OSError as error:
                log.debug(f"could not list {folder}: {error}")


def _hidden_paths(hidden: set[str], shown: set[str]) -> set[str]:
    """Return the paths to hide. A hidden folder that holds something shown is replaced by its other entries."""
    on_the_way = {folder for path in shown for folder in ancestors(path)}
    pending, found = list(hidden - shown), set()
    for path in pending:
        if path in on_the_way:
            pending += {f"{path}/{name}" for name in names_in(path)} - shown
        else:
            found.add(path)
    return set(outermost(found))
