"""The enforcement of the policy's limits on the command's whole process tree, by a cgroup or else by polling."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from msgspec import Struct

from sandboxrun import log
from sandboxrun.fs import clock
from sandboxrun.fs.tree import space_used
from sandboxrun.judge.findings import limit_reached
from sandboxrun.linux.mounts import MARKER
from sandboxrun.linux.process import children_of, descendants
from sandboxrun.policy.keys import Limit
from sandboxrun.policy.schema import Policy
from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.sandbox.supervisor import Supervisor

_POLL_SECONDS = 0.025
_THREADS_PER_PROCESS = 64


class Cgroup:
    method = "a cgroup"

    def __init__(self, parent: str, pid: int, memory: float | None, processes: float | None) -> None:
        self._folder, self._first = Path(parent, f"sandboxrun-{pid}"), str(pid)
        for other in Path(parent).glob("sandboxrun-[0-9]*"):  # a run that was killed leaves its cgroup behind
            if other == self._folder or not os.path.exists(f"/proc/{other.name.partition('-')[2]}"):
                with suppress(OSError):  # the kernel removes only one that has no processes
                    other.rmdir()
        self._folder.mkdir()
        try:
            if memory is not None:
                (self._folder / "memory.max").write_text(str(int(memory)))
                with suppress(FileNotFoundError):  # a kernel without swap
                    (self._folder / "memory.swap.max").write_text("0")
            if processes is not None:  # the kernel counts threads, so this only stops a fork bomb between two polls
                (self._folder / "pids.max").write_text(str(int(processes + 1) * _THREADS_PER_PROCESS))
            # Once the first process has started the command it stays outside, since it must live to end the rest.
            if not children_of([pid]):
                (self._folder / "cgroup.procs").write_text(self._first)
            for member in children_of([pid]):
                (self._folder / "cgroup.procs").write_text(str(member))
        except OSError:
            self.close()
            raise

    def exceeds_memory(self, limit: float) -> bool:
        events = (self._folder / "memory.events").read_text().splitlines()
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in events)

    def processes(self) -> int:
        return len(set((self._folder / "cgroup.procs").read_text().split()) - {self._first})

    def close(self) -> None:
        with log.best_effort("remove the cgroup"):
            self._folder.rmdir()


class _ProcessTree(Struct):
    method = "polling"
    first: int  # the pid of the sandbox's first process

    def processes(self) -> int:
        return len(descendants(self.first))

    def exceeds_memory(self, limit: float) -> bool:
        """Tell whether memory use is over the limit. RSS overcounts shared pages, so the slower PSS confirms it."""
        members, room = descendants(self.first), limit - _bytes_in_memory(self.first)
        return _total(members, lambda p: p.memory_info().rss) > room and _total(members, _pss) > room


def enforce_limits(policy: Policy, supervisor: Supervisor, sandbox: Sandbox, stack: ExitStack) -> list[str]:
    """Start to enforce the limits before the command is released, and return notes for the summary."""
    limits, pid = policy.limits, sandbox.pid
    memory, processes = limits.memory, limits.processes
    is_reached = False

    def stop(limit: Limit, *, gently: bool = False) -> None:
        nonlocal is_reached
        supervisor.stop(None if is_reached else limit_reached(limit), gently=gently)
        is_reached = True

    def poll(limit: Limit, is_exceeded: Callable[[], bool]) -> None:
        def measure() -> None:
            if not is_reached and is_exceeded():
                stop(limit)

        supervisor.loop.every(_POLL_SECONDS, measure)
        supervisor.at_end.append(measure)  # a quick command can pass a limit and end between two polls

    meter: Cgroup | _ProcessTree = _ProcessTree(pid)
    if (memory or processes) and (parent := find_delegated()):
        with log.best_effort("make a cgroup"):
            meter = Cgroup(parent, pid, memory.value if memory else None, processes.value if processes else None)
            stack.callback(meter.close)
    if timeout := limits.timeout:
        supervisor.loop.after(timeout.value, lambda: stop(timeout, gently=True))
    if memory:
        poll(memory, lambda: meter.exceeds_memory(memory.value))
    if processes:
        poll(processes, lambda: meter.processes() > processes.value)
    if disk := limits.disk:
        folders = sandbox.plan.written_folders()
        since = clock.stamp(folders[0])
        poll(disk, lambda: _bytes_written(folders, since) + _bytes_in_memory(pid) > disk.value)
    return [f"memory and processes were limited by {meter.method}"] if memory or processes else []


def find_delegated(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> str | None:
    """Return a cgroup that we may write to and that enables the memory and pids controllers for its children."""
    with log.best_effort("find our cgroup"), open(membership) as lines:
        own = next((root + line[3:].strip().rstrip("/") for line in lines if line.startswith("0::")), root)
        # A cgroup that has processes cannot enable controllers for children, so the parent is the usual answer.
        # Root can write to any cgroup, so for root a writable parent does not prove delegation.
        for folder in (own, os.path.dirname(own)) if own != root and os.geteuid() else (own,):
            with log.best_effort("read a cgroup"), open(f"{folder}/cgroup.subtree_control") as controllers:
                if {"memory", "pids"} <= set(controllers.read().split()) and os.access(folder, os.W_OK):
                    return folder
    return None


def _pss(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.AccessDenied:
        return int(process.memory_info().rss)


def _total(pids: Iterable[int], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):  # the process has ended
            total += measure(psutil.Process(pid))
    return total


def _bytes_in_memory(pid: int) -> int:
    """Return the number of bytes in the sandbox's tmpfs mounts."""
    total = 0
    root = f"/proc/{pid}/root"
    is_built = os.path.exists(root + MARKER)  # until then, that root is the host's
    for folder in (f"{root}/tmp", f"{root}/var/tmp", f"{root}/dev") if is_built else ():
        with suppress(OSError):  # the sandbox has ended
            usage = os.statvfs(folder)
            total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return total


def _bytes_written(folders: Iterable[str], since: int) -> int:
    return sum(space_used(folder, lambda status: clock.is_after(status.st_ctime_ns, since)) for folder in folders)
