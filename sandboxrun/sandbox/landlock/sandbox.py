"""A sandbox made by Landlock and seccomp."""

import errno
import os
import socket
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from sandboxrun.errors import CommandNotRunnable, HostError, NoIsolation
from sandboxrun.fs.paths import relocated
from sandboxrun.fs.tree import remove
from sandboxrun.linux import landlock
from sandboxrun.linux.libc import closing_fd
from sandboxrun.linux.mounts import TcpServer
from sandboxrun.linux.process import Child, ChildFailed
from sandboxrun.linux.seccomp import ALLOW, BASELINE, NOTIFY, Case, Listener, assemble, fail
from sandboxrun.sandbox.backends import MOUNTS_HINT, HostView, Sandbox
from sandboxrun.sandbox.landlock import layout, metadata, processes, reaper
from sandboxrun.sandbox.landlock.files import FileBroker
from sandboxrun.sandbox.landlock.sockets import SOCK_TYPE_MASK, SocketBroker

if TYPE_CHECKING:
    from sandboxrun.network.ingress import Approaches

_FIRST_UNKNOWN = 463  # setxattrat; newer calls may be further ways around Landlock
_DISABLED_CALLS = """
    bpf perf_event_open fanotify_init setns syslog mq_open mq_unlink msgctl msgget msgrcv msgsnd
    semctl semget semop semtimedop shmat shmctl shmget
"""
_XATTR_CALLS = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
# These ioctls change a file's attributes, and need only a descriptor that is open for reading.
_ATTRIBUTE_IOCTLS = {
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820,
    "FS_IOC_SETVERSION": 0x40087602,
    "EXT4_IOC_SETVERSION": 0x40086604,
    "FS_IOC_ENABLE_VERITY": 0x40806685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C6613,
}
_NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_PATH


class LandlockSandbox(Sandbox):
    shares_network = True

    @staticmethod
    def find_problem(host: HostView, *, thorough: bool) -> NoIsolation | None:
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
        calls = [*plan.intercepted_calls, *handlers, *processes.CALLS]
        ruleset = self._own(landlock.create_ruleset(access))
        release, self._release = map(self._own, os.pipe())
        kill_fd, self._kill_writer = map(self._own, os.pipe())
        program = relocated(plan.argv[0], host.moves)
        command = partial(reaper.exec_command, plan, program, ruleset, _seccomp_filter(calls), release)
        with closing_fd(self._open_status()) as status:
            self._reaper = Child(lambda send: reaper.run_reaper(partial(command, send), kill_fd, status, outer))
        self._stack.callback(self._destroy)
        try:
            fds = self._reaper.descriptors()
        except ChildFailed as failure:
            hint = "make bubblewrap work, or run where no other seccomp listener is in place; see `sandboxrun doctor`"
            raise NoIsolation(f"Landlock and seccomp cannot be set up ({failure.reason})", hint) from None
        self._pgid = int(self._status.readline())
        sockets.reaper = files.reaper = self.pid = self._reaper.pid
        handlers |= dict.fromkeys(processes.CALLS, partial(processes.check_target, self.pid))
        self.listener = Listener(fds[0], calls, handlers)
        self._stack.callback(self.listener.close)

    def listen(self) -> list[socket.socket]:
        return self._servers

    def publish(self, ports: Sequence[int]) -> "Approaches":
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


def _seccomp_filter(calls: Iterable[str]) -> bytes:
    cases = []
    for call, at in (("openat", 2), ("open", 1)):
        cases.append(Case(call, NOTIFY, (at, 0, _NOT_PLAIN_READING)))
        cases.append(Case(call, NOTIFY, (at, os.O_RDWR, os.O_ACCMODE | os.O_PATH)))
    cases += BASELINE
    cases += (Case(call, fail(errno.ENOSYS)) for call in _DISABLED_CALLS.split())
    cases += (Case(call, fail(errno.ENOTSUP)) for call in _XATTR_CALLS)
    cases += (Case("ioctl", fail(errno.ENOTSUP), (1, request)) for request in _ATTRIBUTE_IOCTLS.values())
    for call, at in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # with MSG_FASTOPEN, a send also connects
        cases.append(Case(call, fail(errno.EPERM), (at, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN)))
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        cases.append(Case("socketpair", ALLOW, (1, kind, SOCK_TYPE_MASK)))
    cases.append(Case("socketpair", fail(errno.EPERM)))  # one end of a datagram pair can send to any address
    cases.append(Case("prlimit64", ALLOW, (0, 0)))
    cases += (Case(call, NOTIFY) for call in calls if call not in ("open", "openat"))
    return assemble(cases, _FIRST_UNKNOWN)
