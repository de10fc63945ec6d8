"""Holding the command's whole process tree to the policy's limits, by a cgroup or else by polling."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import psutil

from sandboxrun import log
from sandboxrun.fs import clock
from sandboxrun.fs.tree import space_used
from sandboxrun.judge.findings import limit_reached
from sandboxrun.linux.mounts import MARKER
from sandboxrun.linux.process import children
from sandboxrun.policy.keys import Limit
from sandboxrun.policy.schema import Policy
from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.sandbox.supervisor import Supervisor

_POLL_SECONDS = 0.025
_ROOT = "/sys/fs/cgroup"
_THREADS_A_PROCESS = 64


class ResourceLimits:
    def __init__(self, policy: Policy, supervisor: Supervisor, sandbox: Sandbox) -> None:
        """Start to enforce the limits on a sandbox whose command has not been released yet."""
        self._supervisor, self._is_reached = supervisor, False
        memory, processes, pid = policy.limits.memory, policy.limits.processes, sandbox.pid
        in_memory = partial(_bytes_in_memory, pid)
        self._tree = _meter(pid, memory, processes, in_memory)
        self.notes = [f"memory and processes were limited by {self._tree.method}"] if memory or processes else []
        if timeout := policy.limits.timeout:
            supervisor.loop.after(timeout.value, lambda: self._stop(timeout, gently=True))
        if memory:
            self._poll(memory, lambda: self._tree.exceeds_memory(memory.value))
        if processes:
            self._poll(processes, lambda: self._tree.processes() > processes.value)
        if disk := policy.limits.disk:
            since = clock.stamp((folders := sandbox.plan.written_folders())[0])
            self._poll(disk, lambda: _bytes_written(folders, since) + in_memory() > disk.value)

    def _poll(self, limit: Limit, is_exceeded: Callable[[], bool]) -> None:
        def measure() -> None:
            if not self._is_reached and is_exceeded():
                self._stop(limit)

        self._supervisor.loop.every(_POLL_SECONDS, measure)
        self._supervisor.at_end.append(measure)  # a quick command can pass a limit and end between two polls

    def _stop(self, limit: Limit, *, gently: bool = False) -> None:
        is_first, self._is_reached = not self._is_reached, True
        self._supervisor.stop(limit_reached(limit) if is_first else None, gently=gently)

    def close(self) -> None:
        self._tree.close()


def _meter(
    pid: int, memory: Limit | None, processes: Limit | None, in_memory: Callable[[], int]
) -> "Cgroup | ProcessTree":
    if (memory or processes) and (parent := find_delegated()):
        with log.best_effort("make a cgroup"):
            return Cgroup(parent, pid, memory.value if memory else None, processes.value if processes else None)
    return ProcessTree(pid, in_memory)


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


def _bytes_in_memory(pid: int) -> int:
    """What the sandbox's tmpfs mounts hold."""
    total = 0
    root = f"/proc/{pid}/root"
    is_built = os.path.exists(root + MARKER)  # until then, that root is the host's
    for folder in (f"{root}/tmp", f"{root}/var/tmp", f"{root}/dev") if is_built else ():
        with suppress(OSError):
            usage = os.statvfs(folder)
            total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return total


def _bytes_written(folders: Iterable[str], since: int) -> int:
    return sum(space_used(folder, lambda status: clock.is_after(status.st_ctime_ns, since)) for folder in folders)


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
