"""A sandbox made by bubblewrap."""

import fcntl
import os
import select
import signal
import socket
from contextlib import suppress

from msgspec import json

from sandboxrun.errors import CommandNotRunnable, HostError, UsageError
from sandboxrun.fs.durable import write_all
from sandboxrun.sandbox import listener, namespaces
from sandboxrun.sandbox.bwrap_command import FAILURE_FD, options, shim
from sandboxrun.sandbox.bwrap_host import diagnose as diagnose
from sandboxrun.sandbox.bwrap_host import is_doubtful, refusal
from sandboxrun.sandbox.child import Child, ChildFailed, Send, prepare_exec
from sandboxrun.sandbox.confined import MOUNTS_HINT, Confined
from sandboxrun.sandbox.plan import SandboxPlan

MAX_ARGUMENTS = 8000  # bubblewrap takes 9,000, ours included
_DYING_MS = 200  # a process loses its namespaces a moment before it counts as dead


class OverlayRefused(HostError):
    """This machine cannot mount the overlay. A copy may still work."""


class Sandbox(Confined):
    def __init__(self, program: str, plan: SandboxPlan, view: str) -> None:
        """`view` is the workspace's host path. Afterwards `self.view` is open on it, overlay and all."""
        if len(plan.argv) > MAX_ARGUMENTS:
            raise UsageError(f"the command has more than {MAX_ARGUMENTS} arguments", "pass them in a file or on stdin")
        if is_doubtful(has_overlay=bool(plan.overlays)) and (problem := diagnose(program)):
            raise problem
        super().__init__()
        self._program, self.plan = program, plan
        self._init = self._init_fd = -1
        self._was_killed = False
        self.shims = 2 * bool(shim(plan))
        try:
            self._launch(view)
        except BaseException:
            self.close()
            raise

    def _launch(self, view: str) -> None:
        self._gate, self._opener = map(self._own, os.pipe())
        status = self._open_status()
        self._failure, self._failure_writer = map(self._own, os.pipe())
        passed = [_out_of_the_way(status), _out_of_the_way(os.dup(self._gate))]

        def in_memory(content: bytes) -> int:
            passed.append(_out_of_the_way(os.memfd_create("sandboxrun")))
            write_all(passed[-1], content)
            os.lseek(passed[-1], 0, os.SEEK_SET)
            return passed[-1]

        try:
            # Through a descriptor, so that no process list shows the environment.
            settings = in_memory(os.fsencode("\0".join(options(self.plan, in_memory)) + "\0"))
            argv = ["bwrap", "--json-status-fd", str(passed[0]), "--block-fd", str(passed[1]), "--args", str(settings)]
            self._outer = Child(
                lambda send: self._become_bwrap([*argv, "--", *shim(self.plan), *self.plan.argv], passed, view, send)
            )
        finally:
            for fd in passed:
                os.close(fd)
        try:
            view_fd, *heard = self._outer.receive()
            self.view = self._own(view_fd)
            if heard:
                self.listener = listener.Listener(heard[0], self.plan.heard_calls)
                self._resources.callback(self.listener.close)
            self._outer.receive()
        except ChildFailed as failure:
            if failure.stage == "overlay":
                raise OverlayRefused(f"an overlay cannot be mounted here ({failure.reason})") from None
            raise refusal(self._program, str(failure)) from None
        self._resources.callback(self._destroy)

    def _become_bwrap(self, argv: list[str], passed: list[int], view: str, send: Send) -> None:
        namespaces.prepare_for_bwrap(self.plan.overlays)
        prepare_exec(self.plan.streams, passed)
        fds = [os.open(view, os.O_RDONLY | os.O_DIRECTORY)]
        if self.plan.heard_calls:
            with suppress(OSError):  # a process can have only one listener, and some container runtimes take it
                fds.append(listener.install(self.plan.heard_calls))
        send(fds)
        if self.shims:
            os.dup2(_out_of_the_way(self._failure_writer), FAILURE_FD)
        os.execve(self._program, argv, {})  # /proc/1/environ shows what bubblewrap itself was given

    def listen(self) -> list[socket.socket]:
        try:
            self._find_init()
            helper = Child(lambda send: send(namespaces.listen_inside(self._init, self.plan.ports)))
            fds = helper.receive()
        except ProcessLookupError as error:
            raise self._setup_failure() from error
        except ChildFailed as failure:
            if _is_readable(self._init_fd, _DYING_MS):
                raise self._setup_failure() from failure
            raise refusal(self._program, f"the sandbox's network cannot be entered ({failure.reason})") from None
        helper.reap()
        return [self._resources.enter_context(socket.socket(fileno=fd)) for fd in fds]

    def _find_init(self) -> None:
        if self._init >= 0 or not (line := self._status.readline()):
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
        if line and not _is_readable(self._failure, 0):
            return int(json.decode(line)["exit-code"])
        if was_killed:
            return 128 + signal.SIGKILL
        if _is_readable(self._gate, 0):  # it never came to read the byte that released it
            raise self._setup_failure()
        raise CommandNotRunnable(f"{self.plan.argv[0]} cannot be run inside the sandbox", MOUNTS_HINT)

    def _kill_all(self) -> None:
        """bubblewrap exits before the sandbox is dead. Its pid 1 goes last of all."""
        self.signal(signal.SIGKILL)
        _is_readable(self._init_fd, None)

    def _destroy(self) -> None:
        with suppress(ProcessLookupError):
            if self._init_fd < 0:
                self._find_init()
            self._kill_all()
            os.close(self._init_fd)
        os.kill(self._outer.pid, signal.SIGKILL)
        self._outer.reap()


def _out_of_the_way(fd: int) -> int:
    """Moves a descriptor above the shim's."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FAILURE_FD + 1)
    finally:
        os.close(fd)


def _is_readable(fd: int, timeout_ms: int | None) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_ms))
