"""A sandbox made by bubblewrap."""

import fcntl
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import json

from sandboxrun.errors import CommandNotRunnable, HostError, NoIsolation, OverlayRefused, UsageError
from sandboxrun.fs.host import trusted_program
from sandboxrun.linux import seccomp
from sandboxrun.linux.libc import is_readable, memory_file
from sandboxrun.linux.mounts import Bind, Link, Scratch, listen_inside, prepare_for_bwrap
from sandboxrun.linux.process import HELPER_SECONDS, Child, ChildFailed, Send, prepare_exec
from sandboxrun.sandbox.backends import MOUNTS_HINT, HostView, Sandbox, SandboxPlan
from sandboxrun.sandbox.bwrap_host import FILTER, ISOLATION, diagnose, needs_trial_run, refusal

MAX_ARGUMENTS = 8000  # bubblewrap takes 9,000, ours included
_DYING_SECONDS = 0.2  # a process loses its namespaces a moment before it counts as dead
_FAILURE_FD = 9  # the highest that every shell can name


class BubblewrapSandbox(Sandbox):
    _init = _init_fd = -1  # the pid of the sandbox's first process, and a pidfd for it
    _was_killed = False

    @staticmethod
    def find_problem(host: HostView, *, thorough: bool) -> NoIsolation | None:
        program = trusted_program("bwrap", host.environ, host.location.repo)
        return diagnose(program) if thorough or not program else None

    def _build(self, host: HostView, workspace: str) -> None:
        if len(self.plan.argv) > MAX_ARGUMENTS:
            raise UsageError(f"the command has more than {MAX_ARGUMENTS} arguments", "pass them in a file or on stdin")
        self._program = str(trusted_program("bwrap", host.environ, host.location.repo))
        if needs_trial_run(has_overlay=bool(self.plan.overlays)) and (problem := diagnose(self._program)):
            raise problem
        self.shims = 2 * bool(_shim(self.plan))
        self._launch(workspace)

    def _launch(self, view: str) -> None:
        self._gate, self._release = map(self._own, os.pipe())
        status = self._open_status()
        self._failure, self._failure_writer = map(self._own, os.pipe())
        passed = [_out_of_the_way(status), _out_of_the_way(os.dup(self._gate))]

        def in_memory(content: bytes) -> int:
            with memory_file(content) as file:
                passed.append(_out_of_the_way(os.dup(file.fileno())))
            return passed[-1]

        try:
            # Through a descriptor, so that no process list shows the environment.
            settings = in_memory(os.fsencode("\0".join(_options(self.plan, in_memory)) + "\0"))
            argv = ["bwrap", "--json-status-fd", str(passed[0]), "--block-fd", str(passed[1]), "--args", str(settings)]
            self._outer = Child(
                lambda send: self._become_bwrap([*argv, "--", *_shim(self.plan), *self.plan.argv], passed, view, send)
            )
        finally:
            for fd in passed:
                os.close(fd)
        try:
            view_fd, *heard = self._outer.descriptors()
            self.view = self._own(view_fd)
            if heard:
                self.listener = seccomp.Listener(heard[0], self.plan.intercepted_calls)
                self._resources.callback(self.listener.close)
            self._outer.receive()
        except ChildFailed as failure:
            if failure.stage == "overlay":
                raise OverlayRefused(f"an overlay cannot be mounted here ({failure.reason})") from None
            raise refusal(self._program, str(failure), has_started=bool(failure.stage)) from None
        self._resources.callback(self._destroy)

    def _become_bwrap(self, argv: list[str], passed: list[int], view: str, send: Send) -> None:
        prepare_for_bwrap(self.plan.overlays)
        prepare_exec(self.plan.streams, passed)
        fds = [os.open(view, os.O_RDONLY | os.O_DIRECTORY)]
        if self.plan.intercepted_calls:
            with suppress(OSError):  # a process can have only one listener, and some container runtimes take it
                fds.append(seccomp.install(self.plan.intercepted_calls))
        send(fds)
        if self.shims:
            os.dup2(_out_of_the_way(self._failure_writer), _FAILURE_FD)
        os.execve(self._program, argv, {})  # /proc/1/environ shows what bubblewrap itself was given

    def listen(self) -> list[socket.socket]:
        try:
            self._find_init()
            helper = Child(lambda send: send(listen_inside(self._init, self.plan.ports)))
            fds = helper.descriptors()
        except ProcessLookupError as error:
            raise self._setup_failure() from error
        except ChildFailed as failure:
            if is_readable(self._init_fd, _DYING_SECONDS):
                raise self._setup_failure() from failure
            raise refusal(self._program, f"the sandbox's network cannot be entered ({failure.reason})") from None
        helper.reap()
        return [self._resources.enter_context(socket.socket(fileno=fd)) for fd in fds]

    def _find_init(self) -> None:
        if self._init >= 0 or not is_readable(self.fileno(), HELPER_SECONDS) or not (line := self._status.readline()):
            raise ProcessLookupError
        self._init = int(json.decode(line)["child-pid"])
        self._init_fd = os.pidfd_open(self._init)

    def _setup_failure(self) -> HostError:
        return diagnose(self._program) or HostError("bubblewrap could not build the sandbox", "see its message above")

    @property
    def pid(self) -> int:
        return self._init

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._was_killed = True
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._init_fd, number)
        else:
            self._signal_job(self._init, number)

    def wait(self) -> int:
        line = self._status.readline()
        was_killed = self._was_killed
        self._kill_all()
        if line and not is_readable(self._failure):
            return int(json.decode(line)["exit-code"])
        if was_killed:
            return 128 + signal.SIGKILL
        if (code := self._outer.reap()) < 0:
            problem = f"bubblewrap was killed by {signal.Signals(-code).name}, and the command with it"
            raise HostError(problem, "find what killed it, such as the kernel for lack of memory")
        if is_readable(self._gate):  # it never came to read the byte that released it
            raise self._setup_failure()
        raise CommandNotRunnable(f"{self.plan.argv[0]} cannot be run inside the sandbox", MOUNTS_HINT)

    def _kill_all(self) -> None:
        """bubblewrap exits before the sandbox is dead. Its pid 1 goes last of all."""
        self.signal(signal.SIGKILL)
        is_readable(self._init_fd, None)

    def _destroy(self) -> None:
        with suppress(ProcessLookupError):
            if self._init_fd < 0:
                self._find_init()
            self._kill_all()
            os.close(self._init_fd)
        self._outer.kill()


def _out_of_the_way(fd: int) -> int:
    """Moves a descriptor above the _shim's."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FAILURE_FD + 1)
    finally:
        os.close(fd)


def _options(plan: SandboxPlan, in_memory: Callable[[bytes], int]) -> Iterator[str]:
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


def _shim(plan: SandboxPlan) -> list[str]:
    """Makes the pty the command's controlling terminal: a session's leader gets the first one that it opens.

    It writes to _FAILURE_FD if the command cannot be started.
    """
    setsid = next(filter(os.path.exists, ("/usr/bin/setsid", "/bin/setsid")), None) if plan.terminal else None
    if not setsid:
        return []
    stream = next(number for number, fd in enumerate(plan.streams) if os.isatty(fd))
    script = f""": <> /proc/self/fd/{stream}; trap 'echo >&{_FAILURE_FD}' EXIT; {{ exec "$@"; }} {_FAILURE_FD}>&-"""
    return [setsid, "/bin/sh", "-c", script, "sandboxrun"]
