"""A sandbox made by Landlock and seccomp."""

import errno
import os
import signal
import socket
import tempfile
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from sandboxrun.errors import CommandNotRunnable, HostError, NoIsolation
from sandboxrun.fs.paths import relocated
from sandboxrun.fs.tree import remove
from sandboxrun.linux import landlock
from sandboxrun.linux.process import Child, ChildFailed, Send
from sandboxrun.linux.seccomp import ALLOW, BASELINE, NOTIFY, Case, Listener, assemble, fail
from sandboxrun.sandbox.backends import MOUNTS_HINT, HostView, Sandbox
from sandboxrun.sandbox.landlock import layout, metadata, processes, reaper
from sandboxrun.sandbox.landlock.files import FileBroker
from sandboxrun.sandbox.landlock.sockets import SocketBroker

_FIRST_UNKNOWN = 463  # these start with newer ways to set attributes, and nobody knows what follows
_NEW_NAMESPACES = 0x10000000  # without a user namespace, no other can be made
_FAST_OPEN = 0x20000000  # connects as it sends
_SOCKET_TYPE = 0xF
_ABSENT = """
    io_uring_setup bpf perf_event_open fanotify_init setns clone3 syslog mq_open mq_unlink msgctl msgget msgrcv msgsnd
    semctl semget semop semtimedop shmat shmctl shmget
"""
_ATTRIBUTES = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
# Setting a file's flags, project, version, verity or encryption, which a descriptor for reading is enough for.
_ATTRIBUTE_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
_NOT_PLAIN_READING = os.O_ACCMODE | os.O_CREAT | os.O_PATH


class LandlockSandbox(Sandbox):
    @staticmethod
    def find_problem(host: HostView, *, thorough: bool) -> NoIsolation | None:
        return landlock.diagnose()

    def _build(self, host: HostView, workspace: str) -> None:
        self.view = self._own(os.open(workspace, os.O_RDONLY | os.O_DIRECTORY))
        # Not in the state folder, whose path is too long for the sockets that programs make in TMPDIR.
        outer = os.path.realpath(tempfile.mkdtemp(prefix="sandboxrun-"))
        self._resources.callback(remove, outer)
        os.mkdir(temporary := f"{outer}/tmp", 0o700)
        os.mkdir(shared_memory := f"{outer}/shm", 0o700)
        self.plan = plan = layout.lay_out(self.plan, host, temporary, shared_memory)
        writable = tuple(map(os.path.realpath, plan.written_folders()))
        self._doors = [
            self._resources.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024)) for _ in plan.ports
        ]
        ports = {port: door.getsockname()[1] for port, door in zip(plan.ports, self._doors, strict=True)}
        sockets = self._resources.enter_context(closing(SocketBroker(ports, writable)))
        access = layout.access(plan, host)
        files = self._resources.enter_context(closing(FileBroker(access, shared_memory)))
        handlers = sockets.handlers | files.handlers | metadata.handlers(writable)
        heard = [*plan.intercepted_calls, *handlers, *processes.handlers(0)]
        rules = self._own(landlock.create(access))
        gate, self._release, orders, self._orders = map(self._own, (*os.pipe(), *os.pipe()))
        status = self._open_status()
        command = partial(
            reaper.become_command, plan, relocated(plan.argv[0], host.moves), rules, _seccomp_filter(heard), gate
        )

        def work(send: Send) -> None:
            reaper.run_reaper(partial(command, send), orders, status, outer)

        try:
            self._reaper = Child(work)
        finally:
            os.close(status)
        self._resources.callback(self._destroy)
        try:
            fds = self._reaper.descriptors()
        except ChildFailed as failure:
            hint = "make bubblewrap work, or run where no other seccomp listener is in place; see `sandboxrun doctor`"
            raise NoIsolation(f"Landlock and seccomp cannot be set up ({failure.reason})", hint) from None
        self._command = int(self._status.readline())
        sockets.reaper = files.reaper = self.pid
        self.listener = Listener(fds[0], heard, handlers | processes.handlers(self.pid))
        self._resources.callback(self.listener.close)

    @property
    def pid(self) -> int:
        return self._reaper.pid

    def listen(self) -> list[socket.socket]:
        return self._doors

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            os.write(self._orders, b"!")
        else:
            self._signal_job(self._command, number)

    def wait(self) -> int:
        if not (line := self._status.readline()):
            raise HostError("the sandbox's reaper was killed, so its processes may live on", "end them, then `apply`")
        try:
            self._reaper.receive()
        except ChildFailed as failure:
            raise CommandNotRunnable(
                f"{self.plan.argv[0]} cannot be run inside: {failure.reason}", MOUNTS_HINT
            ) from None
        return int(line)

    def _destroy(self) -> None:
        self.signal(signal.SIGKILL)
        self._reaper.reap()


def _seccomp_filter(heard: Iterable[str]) -> bytes:
    refused = fail(errno.EPERM)
    cases = [
        *(
            Case(call, NOTIFY, (at, *flags))
            for call, at in (("openat", 2), ("open", 1))
            for flags in ((0, _NOT_PLAIN_READING), (os.O_RDWR, os.O_ACCMODE | os.O_PATH))
        ),
        *BASELINE,
        *(Case(call, fail(errno.ENOSYS)) for call in _ABSENT.split()),
        *(Case(call, fail(errno.ENOTSUP)) for call in _ATTRIBUTES),
        *(Case("ioctl", fail(errno.ENOTSUP), (1, request)) for request in _ATTRIBUTE_IOCTLS),
        *(Case(call, refused, (0, _NEW_NAMESPACES, _NEW_NAMESPACES)) for call in ("clone", "unshare")),
        *(
            Case(call, refused, (at, _FAST_OPEN, _FAST_OPEN))
            for call, at in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
        ),
        # One end of a datagram pair can send to any address.
        *(Case("socketpair", ALLOW, (1, kind, _SOCKET_TYPE)) for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)),
        Case("socketpair", refused),
        Case("prlimit64", ALLOW, (0, 0)),
        *(Case(call, NOTIFY) for call in heard if call not in ("open", "openat")),
    ]
    return assemble(cases, _FIRST_UNKNOWN)
