"""What a live sandbox uses, found by looking."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from sandboxrun.fs import clock
from sandboxrun.fs.tree import space_used
from sandboxrun.sandbox.root import MARKER


class ProcessTree:
    method = "polling"

    def __init__(self, pid: int, held_in_memory: Callable[[], int]) -> None:
        self._first = psutil.Process(pid)
        self._held_in_memory = held_in_memory

    def _members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return self._first.children(recursive=True)
        return []

    def processes(self) -> int:
        return len(self._members())

    def exceeds_memory(self, limit: float) -> bool:
        """Resident sizes count shared pages many times; the fair figure is slow to get, so it only confirms."""
        members, room = self._members(), limit - self._held_in_memory()
        return _total(members, lambda p: p.memory_info().rss) > room and _total(members, _fair_share) > room

    def close(self) -> None:
        pass


def _fair_share(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.AccessDenied:
        return int(process.memory_info().rss)


def _total(processes: Iterable[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def bytes_in_memory(pid: int) -> int:
    """What the sandbox's tmpfs mounts hold."""
    total = 0
    root = f"/proc/{pid}/root"
    is_built = os.path.exists(root + MARKER)  # until then, that root is the host's
    for folder in (f"{root}/tmp", f"{root}/var/tmp", f"{root}/dev") if is_built else ():
        with suppress(OSError):
            usage = os.statvfs(folder)
            total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return total


def bytes_written(folders: Iterable[str], since: int) -> int:
    return sum(space_used(folder, lambda status: clock.is_after(status.st_ctime_ns, since)) for folder in folders)
