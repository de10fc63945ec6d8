"""A plan as bubblewrap's command line."""

import os
from collections.abc import Callable, Iterator

from sandboxrun.fs.mounts import Bind, Link, Scratch
from sandboxrun.sandbox import seccomp
from sandboxrun.sandbox.bwrap_host import FILTER, ISOLATION
from sandboxrun.sandbox.plan import SandboxPlan

FAILURE_FD = 9  # the highest that every shell can name


def options(plan: SandboxPlan, in_memory: Callable[[bytes], int]) -> Iterator[str]:
    yield from ISOLATION
    if os.geteuid() == 0:  # root owns the files of /proc, whose modes the host shares
        yield from ("--remount-ro", "/proc")
    for mount in plan.mounts:
        if isinstance(mount, Bind):
            yield from ("--bind" if mount.writable else "--ro-bind", mount.source, mount.target)
        elif isinstance(mount, Link):
            yield from ("--symlink", mount.source, mount.target)
        elif isinstance(mount, Scratch):
            yield from ("--tmpfs", mount.target)
        else:
            yield from ("--perms", "0644", "--file", str(in_memory(mount.content)), mount.target)
    yield from ("--remount-ro", "/", "--chdir", plan.cwd)
    yield from ("--seccomp", str(in_memory(seccomp.assemble(FILTER))))
    for name, value in plan.environment.items():
        yield from ("--setenv", name, value)


def shim(plan: SandboxPlan) -> list[str]:
    """Makes the pty the command's controlling terminal: a session's leader gets the first one that it opens.

    It writes to FAILURE_FD if the command cannot be started.
    """
    setsid = next(filter(os.path.exists, ("/usr/bin/setsid", "/bin/setsid")), None) if plan.terminal else None
    if not setsid:
        return []
    stream = next(number for number, fd in enumerate(plan.streams) if os.isatty(fd))
    script = f""": <> /proc/self/fd/{stream}; trap 'echo >&{FAILURE_FD}' EXIT; {{ exec "$@"; }} {FAILURE_FD}>&-"""
    return [setsid, "/bin/sh", "-c", script, "sandboxrun"]
