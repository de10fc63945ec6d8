"""A sandbox made by bubblewrap."""

import fcntl
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import json

from sandboxrun.errors import CommandNotRunnable, HostError, MountGone, NoIsolation, OverlayRefused, UsageError
from sandboxrun.fs.host import trusted_program
from sandboxrun.linux import seccomp
from sandboxrun.linux.libc import closing_fd, is_readable, memory_file, pidfd_open, pidfd_send_signal
from sandboxrun.linux.listener import Listener
from sandboxrun.linux.mounts import (
    Bind,
    Link,
    TcpServer,
    Tmpfs,
    listen_inside,
    pick_mount,
    prepare_for_bwrap,
    supply_sockets,
    tcp_servers,
)
from sandboxrun.linux.process import HELPER_SECONDS, Child, ChildFailed, Send, prepare_exec
from sandboxrun.sandbox.backends import MOUNTS_HINT, HostView, Sandbox, SandboxPlan
from sandboxrun.sandbox.bwrap_host import FILTER, ISOLATION, diagnose, needs_probe, refusal
lazy from sandboxrun.network.ingress import Approaches

_MAX_ARGUMENTS = 8000  # bubblewrap takes 9,000, ours included
_DYING_SECONDS = 0.2  # a process loses its namespaces a moment before it counts as dead
_FAILURE_FD = 9  # the highest descriptor that every shell can redirect


class BubblewrapSandbox(Sandbox):
    pid = _init_fd = -1  # the pid of the sandbox's first process, and a pidfd for it
    _was_killed = False

    @staticmethod
    def find_problem(host: HostView, *, has_overlay: bool) -> NoIsolation | None:
        program = trusted_program("bwrap", host.environ, host.location.repo)
        return diagnose(program) if not program or needs_probe(has_overlay=has_overlay) else None

    def _build(self, host: HostView, workspace: str) -> None:
        if len(self.plan.argv) > _MAX_ARGUMENTS:
            raise UsageError(f"the command has more than {_MAX_ARGUMENTS} arguments", "pass them in a file or on stdin")
        self._program = str(trusted_program("bwrap", host.environ, host.location.repo))
        shim = _shim(self.plan)
        self.shims = 2 if shim else 0  # setsid and sh
        self._release_reader, self._release = map(self._own, os.pipe())
        status = self._open_status()
        self._failure, self._failure_writer = map(self._own, os.pipe())
        passed = [_move_up(status), _move_up(os.dup(self._release_reader))]

        def in_memory(content: bytes) -> int:
            with memory_file(content) as file:
                passed.append(_move_up(os.dup(file.fileno())))
            return passed[-1]

        try:
            # The options go through a descriptor, so that no process list shows the environment.
            settings = in_memory(os.fsencode("\0".join(_options(self.plan, in_memory)) + "\0"))
            argv = ["bwrap", "--json-status-fd", str(passed[0]), "--block-fd", str(passed[1]), "--args", str(settings)]
            argv += ["--", *shim, *self.plan.argv]
            self._bwrap = Child(lambda send: self._exec_bwrap(argv, passed, workspace, send))
        finally:
            for fd in passed:
                os.close(fd)
        try:
            view_fd, *listener_fds = self._bwrap.descriptors()
            self.view = self._own(view_fd)
            if self.plan.overlays:
                self.picked = self._own(listener_fds.pop(0))
            if listener_fds:
                self.listener = Listener(listener_fds[0], self.plan.intercepted_calls)
                self._stack.callback(self.listener.close)
            self._bwrap.receive()
        except ChildFailed as failure:
            if failure.stage == "overlay":
                raise OverlayRefused(f"an overlay cannot be mounted here ({failure.reason})") from None
            raise refusal(self._program, str(failure), has_started=bool(failure.stage)) from None
        self._stack.callback(self._destroy)

    def _exec_bwrap(self, argv: list[str], passed: list[int], view: str, send: Send) -> None:
        prepare_for_bwrap(self.plan.overlays)
        prepare_exec(self.plan.streams, passed)
        fds = [os.open(view, os.O_RDONLY | os.O_DIRECTORY)]
        fds += [pick_mount(view)] if self.plan.overlays else []
        cases = [seccomp.Case(call, seccomp.NOTIFY) for call in self.plan.intercepted_calls]
        if cases:
            with suppress(OSError):  # a process can have only one listener, and some container runtimes take it
                fds.append(seccomp.install(seccomp.assemble(cases)))
        send(fds)
        if self.shims:
            os.dup2(_move_up(self._failure_writer), _FAILURE_FD)
        os.execve(self._program, argv, {})  # /proc/1/environ shows what bubblewrap itself was given

    def listen(self) -> list[socket.socket]:
        try:
            self._find_init()
            helper = Child(lambda send: send(listen_inside(self.pid, self.plan.ports)))
            fds = helper.descriptors()
        except ProcessLookupError as error:
            raise self._setup_failure() from error
        except ChildFailed as failure:
            if is_readable(self._init_fd, _DYING_SECONDS):
                raise self._setup_failure() from failure
            raise refusal(self._program, f"the sandbox's network cannot be entered ({failure.reason})") from None
        self._stack.callback(helper.reap)
        return [self._stack.enter_context(socket.socket(fileno=fd)) for fd in fds]

    def publish(self, ports: Sequence[int]) -> Approaches:
        """Keep a helper in the sandbox's network to make sockets, since a process with threads cannot enter it."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._stack.enter_context(ours).settimeout(HELPER_SECONDS)
        with theirs:
            self._stack.callback(Child(lambda send: supply_sockets(self.pid, theirs)).kill)
        if not ours.recv(1):  # the network was entered a moment ago, so the sandbox has died since
            raise self._setup_failure()
        lock = threading.Lock()

        def approaches(port: int) -> Iterator[tuple[socket.socket, str]]:
            for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
                with lock:
                    ours.send(bytes([family]))
                    fds = socket.recv_fds(ours, 1, 1)[1]
                for fd in fds:
                    os.set_inheritable(fd, False)
                    yield socket.socket(fileno=fd), host

        return approaches

    def servers(self) -> set[TcpServer]:
        return tcp_servers(self.pid)

    def _find_init(self) -> None:
        if self.pid >= 0 or not is_readable(self.fileno(), HELPER_SECONDS):
            raise ProcessLookupError
        if not (line := self._status.readline()):
            raise ProcessLookupError
        self.pid = self._pgid = int(json.decode(line)["child-pid"])
        self._init_fd = pidfd_open(self.pid)

    def _setup_failure(self) -> HostError:
        for mount in self.plan.mounts:
            if isinstance(mount, Bind) and mount.source.endswith(".pack") and not os.path.exists(mount.source):
                return MountGone(f"{mount.source} was deleted while the sandbox was being built", "try again")
        return diagnose(self._program) or HostError("bubblewrap could not build the sandbox", "see its message above")

    def kill(self) -> None:
        self._was_killed = True
        with suppress(ProcessLookupError):
            pidfd_send_signal(self._init_fd, signal.SIGKILL)

    def wait(self) -> int:
        line = self._status.readline()
        was_killed = self._was_killed
        self._kill_and_wait()
        if line and not is_readable(self._failure):
            return int(json.decode(line)["exit-code"])
        if was_killed:
            return 128 + signal.SIGKILL
        if (code := self._bwrap.reap()) < 0:
            problem = f"bubblewrap was killed by {signal.Signals(-code).name}, and the command with it"
            raise HostError(problem, "find what killed it, such as the kernel for lack of memory")
        if is_readable(self._release_reader):  # bubblewrap failed before it read the byte that releases the command
            raise self._setup_failure()
        raise CommandNotRunnable(f"{self.plan.argv[0]} cannot be run inside the sandbox", MOUNTS_HINT)

    def _kill_and_wait(self) -> None:
        """Kill the sandbox and wait for its pid 1, which dies last. bubblewrap itself exits earlier."""
        self.kill()
        is_readable(self._init_fd, None)

    def _destroy(self) -> None:
        with suppress(ProcessLookupError):
            if self._init_fd < 0:
                self._find_init()
            self._kill_and_wait()
            os.close(self._init_fd)
        self._bwrap.kill()


def _move_up(fd: int) -> int:
    """Move a descriptor above _FAILURE_FD, so that the shim's descriptor cannot replace it."""
    with closing_fd(fd):
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FAILURE_FD + 1)


def _options(plan: SandboxPlan, in_memory: Callable[[bytes], int]) -> Iterator[str]:
    yield from ISOLATION
    if os.geteuid() == 0:  # root owns the files of /proc, whose modes the host shares
        yield from ("--remount-ro", "/proc")
    for mount in plan.mounts:
        if isinstance(mount, Bind):
            yield from ("--bind" if mount.writable else "--ro-bind", mount.source, mount.target)
        elif isinstance(mount, Link):
            yield from ("--symlink", mount.source, mount.target)
        elif isinstance(mount, Tmpfs):
            yield from ("--tmpfs", mount.target)
        else:
            yield from ("--perms", "0644", "--file", str(in_memory(mount.content)), mount.target)
    yield from ("--remount-ro", "/", "--chdir", plan.cwd)
    yield from ("--seccomp", str(in_memory(seccomp.assemble(FILTER))))
    for name, value in plan.environment.items():
        yield from ("--setenv", name, value)


def _shim(plan: SandboxPlan) -> list[str]:
    """Return the command prefix that makes the pty the controlling terminal, or nothing if none is needed.

    A session leader acquires the first terminal that it opens. The shim writes to _FAILURE_FD if the exec fails.
    """
    setsid = next(filter(os.path.exists, ("/usr/bin/setsid", "/bin/setsid")), None) if plan.terminal else None
    if not setsid:
        return []
    stream = next(number for number, fd in enumerate(plan.streams) if os.isatty(fd))
    script = f""": <> /proc/self/fd/{stream}; trap 'echo >&{_FAILURE_FD}' EXIT; {{ exec "$@"; }} {_FAILURE_FD}>&-"""
    return [setsid, "/bin/sh", "-c", script, "sandboxrun"]
