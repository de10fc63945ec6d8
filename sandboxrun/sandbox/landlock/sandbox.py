"""A sandbox made by Landlock and seccomp."""

import os
import socket
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from sandboxrun.errors import CommandNotRunnable, HostError, NoIsolation
from sandboxrun.fs.paths import relocated
from sandboxrun.fs.tree import remove
from sandboxrun.linux import landlock
from sandboxrun.linux.libc import closing_fd, read_memory
from sandboxrun.linux.listener import Listener
from sandboxrun.linux.mounts import TcpServer
from sandboxrun.linux.process import Child, ChildFailed
from sandboxrun.sandbox.backends import LISTENER_HINT, MOUNTS_HINT, HostView, Sandbox
from sandboxrun.sandbox.landlock import layout, metadata, processes, reaper, signals
from sandboxrun.sandbox.landlock.files import FileBroker
from sandboxrun.sandbox.landlock.filter import seccomp_filter
from sandboxrun.sandbox.landlock.sockets import SocketBroker
lazy from sandboxrun.network.ingress import Approaches


class LandlockSandbox(Sandbox):
    shares_network = True

    @staticmethod
    def find_problem(host: HostView, *, has_overlay: bool) -> NoIsolation | None:
        return landlock.diagnose()

    def _build(self, host: HostView, workspace: str) -> None:
        self.view = self._own(os.open(workspace, os.O_RDONLY | os.O_DIRECTORY))
        # The state folder's path would be too long for the Unix sockets that programs make in TMPDIR.
        outer = os.path.realpath(tempfile.mkdtemp(prefix="sandboxrun-"))
        self._stack.callback(remove, outer)
        os.mkdir(temporary := f"{outer}/tmp", 0o700)
        os.mkdir(shared_memory := f"{outer}/shm", 0o700)
        self.plan = plan = layout.lay_out(self.plan, host, temporary, shared_memory)
        writable = tuple(map(os.path.realpath, plan.written_folders()))
        self._servers, ports = [], {}
        for port in plan.ports:
            server = self._stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
            self._servers.append(server)
            ports[port] = server.getsockname()[1]
        self._sockets = sockets = self._stack.enter_context(closing(SocketBroker(ports, writable)))
        access = layout.access(plan, host)
        files = self._stack.enter_context(closing(FileBroker(access, layout.texts(plan), shared_memory)))
        handlers = sockets.handlers | files.handlers
        handlers |= dict.fromkeys(metadata.CALLS, partial(metadata.change, writable))
        signal_calls = () if "signals" in landlock.enforced() else signals.CALLS
        calls = [*dict.fromkeys((*plan.intercepted_calls, *handlers, *processes.CALLS, *signal_calls))]
        code = seccomp_filter(calls, landlock.enforced())
        ruleset = self._own(landlock.create_ruleset(access))
        release, self._release = map(self._own, os.pipe())
        kill_fd, self._kill_writer = map(self._own, os.pipe())
        program = relocated(plan.argv[0], host.moves)
        command = partial(reaper.exec_command, plan, program, ruleset, code, release)
        with closing_fd(self._open_status()) as status:
            self._reaper = Child(lambda send: reaper.run_reaper(partial(command, send), kill_fd, status, outer))
        self._stack.callback(self._destroy)
        try:
            fds = self._reaper.descriptors()
        except ChildFailed as failure:
            raise NoIsolation(f"Landlock and seccomp cannot be set up ({failure.reason})", LISTENER_HINT) from None
        self._pgid = int(self._status.readline())
        sockets.reaper = files.reaper = self.pid = self._reaper.pid
        handlers |= dict.fromkeys(processes.CALLS, partial(processes.check_target, self.pid))
        handlers |= dict.fromkeys(signal_calls, partial(signals.send, self.pid))
        self.listener = Listener(fds[0], calls, handlers)
        self._stack.callback(self.listener.close)
        try:
            read_memory(self._pgid, id(self), 1)  # it is a fork of ours, so it has that address
        except PermissionError:
            problem = "Landlock needs to read the arguments of the command's system calls, which this machine forbids"
            raise NoIsolation(
                problem, "set kernel.yama.ptrace_scope to 1, or let the container call process_vm_readv"
            ) from None

    def listen(self) -> list[socket.socket]:
        return self._servers

    def publish(self, ports: Sequence[int]) -> Approaches:
        self._sockets.published = ports
        return lambda port: ((socket.socket(), host) for host in self._sockets.published_at(port))

    def servers(self) -> set[TcpServer]:
        return self._sockets.servers()

    def kill(self) -> None:
        os.write(self._kill_writer, b"!")

    def wait(self) -> int:
        if not (line := self._status.readline()):
            raise HostError("the sandbox's reaper was killed, so its processes may live on", "end them, then `apply`")
        try:
            self._reaper.receive()
        except ChildFailed as failure:
            problem = f"{self.plan.argv[0]} cannot be run inside: {failure.reason}"
            raise CommandNotRunnable(problem, MOUNTS_HINT) from None
        return int(line)

    def _destroy(self) -> None:
        self.kill()
        self._reaper.reap()
