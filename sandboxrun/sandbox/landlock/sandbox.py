"""A sandbox made by Landlock and seccomp."""

import os
import signal
import socket
import tempfile
from contextlib import closing, suppress
from functools import partial

from sandboxrun.errors import CommandNotRunnable, HostError, NoIsolation
from sandboxrun.fs.mounts import relocated
from sandboxrun.fs.tree import remove
from sandboxrun.sandbox.child import Child, ChildFailed, Send
from sandboxrun.sandbox.confined import MOUNTS_HINT, Confined
from sandboxrun.sandbox.landlock import filter, keeper, layout, metadata, processes, ruleset
from sandboxrun.sandbox.landlock.files import Files
from sandboxrun.sandbox.landlock.sockets import Sockets
from sandboxrun.sandbox.listener import Listener
from sandboxrun.sandbox.plan import SandboxPlan


class Landlocked(Confined):
    shims = 0

    def __init__(self, plan: SandboxPlan, site: layout.Site, view: str) -> None:
        super().__init__()
        try:
            self.view = self._own(os.open(view, os.O_RDONLY | os.O_DIRECTORY))
            self._launch(plan, site)
        except BaseException:
            self.close()
            raise

    def _launch(self, plan: SandboxPlan, site: layout.Site) -> None:
        # Not in the state folder, whose path is too long for the sockets that programs make in TMPDIR.
        outer = os.path.realpath(tempfile.mkdtemp(prefix="sandboxrun-"))
        self._resources.callback(remove, outer)
        os.mkdir(temporary := f"{outer}/tmp", 0o700)
        os.mkdir(shared_memory := f"{outer}/shm", 0o700)
        self.plan = plan = layout.lay_out(plan, site, temporary, shared_memory)
        writable = tuple(map(os.path.realpath, plan.written_folders()))
        self._doors = [
            self._resources.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024)) for _ in plan.ports
        ]
        ports = {port: door.getsockname()[1] for port, door in zip(plan.ports, self._doors, strict=True)}
        sockets = self._resources.enter_context(closing(Sockets(ports, writable)))
        access = layout.access(plan, site)
        files = self._resources.enter_context(closing(Files(access, shared_memory)))
        handlers = sockets.handlers | files.handlers | metadata.handlers(writable)
        heard = [*plan.heard_calls, *handlers, *processes.handlers(0)]
        rules = self._own(ruleset.create(access))
        gate, self._opener, orders, self._orders = map(self._own, (*os.pipe(), *os.pipe()))
        status = self._open_status()
        command = partial(
            keeper.become_command, plan, relocated(plan.argv[0], site.moves), rules, filter.program(heard), gate
        )

        def work(send: Send) -> None:
            keeper.keep(partial(command, send), orders, status, outer)

        try:
            self._keeper = Child(work)
        finally:
            os.close(status)
        self._resources.callback(self._destroy)
        try:
            fds = self._keeper.receive()
        except ChildFailed as failure:
            hint = "make bubblewrap work, or run where no other seccomp listener is in place; see `sandboxrun doctor`"
            raise NoIsolation(f"no isolation: Landlock and seccomp cannot be set up ({failure.reason})", hint) from None
        self._command = int(self._status.readline())
        sockets.keeper = files.keeper = self.pid
        self.listener = Listener(fds[0], heard, handlers | processes.handlers(self.pid))
        self._resources.callback(self.listener.close)

    @property
    def pid(self) -> int:
        return self._keeper.pid

    def listen(self) -> list[socket.socket]:
        return self._doors

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            os.write(self._orders, b"!")
        else:
            self._signal_job(self._command, number)

    def wait(self) -> int:
        if not (line := self._status.readline()):
            raise HostError("the sandbox's keeper was killed, so its processes may live on", "end them, then `apply`")
        try:
            self._keeper.receive()
        except ChildFailed as failure:
            raise CommandNotRunnable(
                f"{self.plan.argv[0]} cannot be run inside: {failure.reason}", MOUNTS_HINT
            ) from None
        return int(line)

    def _destroy(self) -> None:
        self.signal(signal.SIGKILL)
        with suppress(ChildProcessError):  # a keeper whose command failed to start has been reaped
            self._keeper.reap()
