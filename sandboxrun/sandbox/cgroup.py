"""A cgroup (version 2) for one run, where one is delegated to us."""

import os
from contextlib import suppress

from sandboxrun.sandbox.child import children

_ROOT = "/sys/fs/cgroup"
_THREADS_A_PROCESS = 64


def find_delegated(root: str = _ROOT, membership: str = "/proc/self/cgroup") -> str | None:
    """A cgroup of ours that hands the memory and pids controllers to its children."""
    with suppress(OSError), open(membership) as lines:
        own = next((root + line[3:].strip().rstrip("/") for line in lines if line.startswith("0::")), root)
        # A cgroup with processes in it can hand nothing down, so usually it is the parent. Root may write anywhere,
        # so for root that proves no delegation.
        for folder in (own, os.path.dirname(own)) if own != root and os.geteuid() else (own,):
            with suppress(OSError), open(f"{folder}/cgroup.subtree_control") as controllers:
                if {"memory", "pids"} <= set(controllers.read().split()) and os.access(folder, os.W_OK):
                    return folder
    return None


class Cgroup:
    method = "a cgroup"

    def __init__(self, parent: str, pid: int, memory: float | None, processes: float | None) -> None:
        self._folder = f"{parent}/sandboxrun-{pid}"
        os.mkdir(self._folder)
        try:
            if memory is not None:
                self._write("memory.max", int(memory))
                with suppress(FileNotFoundError):  # a kernel without swap
                    self._write("memory.swap.max", 0)
            if processes is not None:  # the kernel counts threads, so this only stops a fork bomb between two looks
                self._write("pids.max", int(processes + 1) * _THREADS_A_PROCESS)
            for member in (pid, *children(pid)):
                self._write("cgroup.procs", member)
        except OSError:
            self.close()
            raise

    def _write(self, name: str, value: int) -> None:
        with open(f"{self._folder}/{name}", "w") as file:
            file.write(str(value))

    def _read(self, name: str) -> list[str]:
        with open(f"{self._folder}/{name}") as file:
            return file.read().splitlines()

    def exceeds_memory(self, limit: float) -> bool:
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in self._read("memory.events"))

    def processes(self) -> int:
        return len(self._read("cgroup.procs")) - 1

    def close(self) -> None:
        with suppress(OSError):
            os.rmdir(self._folder)
