"""Holding the whole process tree to the policy's limits."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandboxrun.fs import clock
from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Limit, Policy
from sandboxrun.policy.units import parse_size, parse_time
from sandboxrun.sandbox import usage
from sandboxrun.sandbox.cgroup import Cgroup, find_delegated
from sandboxrun.sandbox.supervisor import Supervisor

_POLL_SECONDS = 0.025


class Limits:
    def __init__(
        self, policy: Policy, supervisor: Supervisor, pid: int, on_disk: list[str], found: Callable[[Finding], None]
    ) -> None:
        """`pid` is the sandbox's first process, not yet released. `on_disk` are the folders that it writes to."""
        self._supervisor, self._found = supervisor, found
        self._is_hit = False
        memory, disk = policy.lowest("limits.memory", parse_size), policy.lowest("limits.disk", parse_size)
        processes = policy.lowest("limits.processes")
        in_memory = partial(usage.bytes_in_memory, pid)
        self._tree = _meter(pid, memory, processes, in_memory)
        self.notes = [f"memory and processes were limited by {self._tree.method}"] if memory or processes else []
        if timeout := policy.lowest("limits.timeout", parse_time):
            supervisor.loop.after(timeout.value, lambda: self.hit(timeout, gently=True))
        if memory:
            self._poll(memory, lambda: self._tree.exceeds_memory(memory.value))
        if processes:
            self._poll(processes, lambda: self._tree.processes() > processes.value)
        if disk:
            since = clock.stamp(on_disk[0])
            self._poll(disk, lambda: usage.bytes_written(on_disk, since) + in_memory() > disk.value)

    def _poll(self, limit: Limit, is_exceeded: Callable[[], bool]) -> None:
        def look() -> None:
            if not self._is_hit and is_exceeded():
                self.hit(limit)

        self._supervisor.loop.every(_POLL_SECONDS, look)
        self._supervisor.at_end.append(look)  # a quick command can pass a limit and end between two looks

    def hit(self, limit: Limit, *, gently: bool = False) -> None:
        if not self._is_hit:
            self._is_hit = True
            self._found(Finding(limit.key, "hold", f"stopped at the limit of {limit.text}", None, limit.source))
        self._supervisor.stop(gently=gently)

    def close(self) -> None:
        self._tree.close()


def _meter(
    pid: int, memory: Limit | None, processes: Limit | None, in_memory: Callable[[], int]
) -> Cgroup | usage.ProcessTree:
    if (memory or processes) and (parent := find_delegated()):
        with suppress(OSError):
            return Cgroup(parent, pid, memory.value if memory else None, processes.value if processes else None)
    return usage.ProcessTree(pid, in_memory)
