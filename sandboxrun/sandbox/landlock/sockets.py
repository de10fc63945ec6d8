"""The command's sockets. It shares the host's network, so we make each socket, and bind and connect it ourselves.

Landlock filters TCP by port and not by address, and covers neither UDP nor the paths of Unix sockets.
"""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from sandboxrun.linux.libc import AT_FDCWD
from sandboxrun.linux.listener import Call, Handler
from sandboxrun.linux.mounts import TcpServer, tcp_servers
from sandboxrun.sandbox.landlock.metadata import open_writable
from sandboxrun.sandbox.landlock.processes import open_files

SOCK_TYPE_MASK = 0xF
_SWEEP_EVERY, _MAX_UNUSED = 128, 512
_TCP = ((socket.AF_INET, socket.SOCK_STREAM), (socket.AF_INET6, socket.SOCK_STREAM))
_UNIX = ((socket.AF_UNIX, socket.SOCK_STREAM), (socket.AF_UNIX, socket.SOCK_SEQPACKET))
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::": "::1", "::1": "::1"}
_MAPPED = "::ffff:127.0.0.1"
# We listen on a published port ourselves, so its server gets another loopback address, one for each family. It keeps
# its port, which servers read back to build their URLs.
_ASIDE_IPV4, _ASIDE_IPV6 = "127.83.82.4", "127.83.82.6"
_ASIDE = (_ASIDE_IPV4, _ASIDE_IPV6)


class SocketBroker:
    def __init__(self, ports: dict[int, int], writable: tuple[str, ...]) -> None:
        """Prepare the handlers. `ports` maps each port that the command is given to the one where we really listen."""
        self._ports, self._writable = ports, writable
        self._unused: dict[int, socket.socket] = {}  # by inode; dropped once used, or the command could not close it
        self._listeners: dict[object, set[int]] = {}  # the inodes that have listened on a port or an abstract name
        self._sweep_at = _SWEEP_EVERY
        self._is_closed = False
        self.reaper = 0
        self.published: Sequence[int] = ()
        self.handlers: dict[str, Handler] = {"socket": self._create, "bind": self._bind}
        self.handlers |= {"listen": self._listen, "connect": self._connect}

    def close(self) -> None:
        self._is_closed = True
        for inode in list(self._unused):
            self._unused.pop(inode).close()

    def servers(self) -> set[TcpServer]:
        return set(filter(self._is_ours, tcp_servers())) if self._listeners else set()

    def published_at(self, port: int) -> list[str]:
        """Return the IPv4 addresses at which the command listens on a published port now."""
        return sorted(server.host for server in self.servers() if server.port == port)

    def _is_ours(self, server: TcpServer) -> bool:
        return server.inode in self._listeners.get(server.port, ())

    def _create(self, call: Call) -> int | None:
        family, kind, protocol = map(call.number, range(3))
        if (family, protocol) == (socket.AF_NETLINK, socket.NETLINK_ROUTE):
            return None  # this lists the interfaces, which many servers need in order to start
        shape = (family, kind & SOCK_TYPE_MASK)
        if not ((shape in _TCP and protocol in (0, socket.IPPROTO_TCP)) or shape in _UNIX):
            return errno.EACCES
        if len(self._unused) >= min(self._sweep_at, _MAX_UNUSED):
            self._sweep()
        if len(self._unused) >= _MAX_UNUSED:  # each takes one of our own descriptors
            return errno.EMFILE
        made = socket.socket(family, kind, protocol)
        self._unused[os.fstat(made.fileno()).st_ino] = made
        call.return_fd(made.fileno(), close_on_exec=bool(kind & socket.SOCK_CLOEXEC))
        return 0

    def _sweep(self) -> None:
        """Close our copies of the sockets that the command has closed."""
        held = open_files(self.reaper)
        for inode in list(self._unused):
            if f"socket:[{inode}]" not in held:
                self._unused.pop(inode).close()
        self._sweep_at = len(self._unused) + _SWEEP_EVERY

    def _find(self, call: Call) -> tuple[int, socket.socket | None]:
        inode = os.stat(f"/proc/{call.pid}/fd/{call.number(0)}").st_ino
        call.check_still_waiting()
        return inode, self._unused.get(inode)

    def _bind(self, call: Call) -> int | None:
        sock = self._find(call)[1]
        if sock is None or sock.family == socket.AF_UNIX:
            return None  # Landlock judges the path, and `_listen` a TCP socket that takes the descriptor meanwhile
        host, port = _internet_address(call, sock)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)  # or it could join a server of the host's
        if host == "::" and not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
            host = _MAPPED  # it asked for both families, and most clients come by IPv4
        if host not in (*_LOOPBACK, _MAPPED):
            return errno.EADDRNOTAVAIL
        others = list(self._unused.values())
        if port and any(other.family != socket.AF_UNIX and other.getsockname()[1] == port for other in others):
            self._sweep()  # a free port is often found by binding a socket and closing it
        host = _LOOPBACK.get(host, host)
        if port in self.published:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier run's connections may linger
            host = _in_family_of(sock, _ASIDE_IPV6 if host == "::1" else _ASIDE_IPV4)
        sock.bind((host, port))
        return 0

    def _listen(self, call: Call) -> int:
        inode, sock = self._find(call)
        if sock is None:
            return 0 if any(inode in inodes for inodes in self._listeners.values()) else errno.EINVAL
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
            if not sock.getsockname()[1]:  # the kernel would take every address
                sock.bind(("127.0.0.1" if sock.family == socket.AF_INET else "::1", 0))
            if sock.getsockname()[0].removeprefix("::ffff:") not in (*_LOOPBACK.values(), *_ASIDE):
                return errno.EADDRNOTAVAIL
        sock.listen(call.number(1))
        name = sock.getsockname()
        self._listeners.setdefault(name if sock.family == socket.AF_UNIX else name[1], set()).add(inode)
        self._unused.pop(inode).close()
        return 0

    def _connect(self, call: Call) -> int | Callable[[], int]:
        inode, sock = self._find(call)
        if sock is None:
            return errno.EISCONN
        with ExitStack() as stack:
            address = self._unix_peer(call, stack) if sock.family == socket.AF_UNIX else self._tcp_peer(call, sock)
            if isinstance(address, int):
                return address
            # Another of the command's threads could make even a non-blocking socket block.
            return partial(self._finish_connect, inode, self._unused.pop(inode), address, stack.pop_all())

    def _finish_connect(
        self, inode: int, sock: socket.socket, address: tuple[str, int] | str | bytes, held: ExitStack
    ) -> int:
        """Connect on a thread of its own: a full backlog blocks, and the server may need our answers to go on."""
        with held:
            result = sock.connect_ex(address)
        if result in (0, errno.EINPROGRESS) or self._is_closed:
            sock.close()
        else:
            self._unused[inode] = sock
        return result

    def _tcp_peer(self, call: Call, sock: socket.socket) -> tuple[str, int] | int:
        """Return the address to connect to, or an error number."""
        host, port = _internet_address(call, sock)
        if port in self.published and host.removeprefix("::ffff:") in (*_LOOPBACK, *_ASIDE):
            hosts = self.published_at(port)
            return (_in_family_of(sock, hosts[0]), port) if hosts else errno.ECONNREFUSED
        if host not in (*_LOOPBACK, _MAPPED):
            return errno.ENETUNREACH
        if port in self._ports:
            return "127.0.0.1" if sock.family == socket.AF_INET else _MAPPED, self._ports[port]
        now = [server for server in tcp_servers() if server.port == port] if port in self._listeners else []
        if not now or not all(map(self._is_ours, now)):  # the host may have taken a port that the command has closed
            return errno.ECONNREFUSED
        return _LOOPBACK.get(host, host), port

    def _unix_peer(self, call: Call, stack: ExitStack) -> str | bytes | int:
        name = call.read(call.arguments[1], min(max(call.number(2), 0), 110))[2:]
        if name[:1] == b"\0":
            return name if _is_open(self._listeners.get(name, set())) else errno.ECONNREFUSED
        path = os.fsdecode(name.partition(b"\0")[0])
        fd = stack.enter_context(open_writable(call, AT_FDCWD, path, self._writable))
        return f"/proc/self/fd/{fd}"


def _internet_address(call: Call, sock: socket.socket) -> tuple[str, int]:
    raw = call.read(call.arguments[1], min(max(call.number(2), 0), 28))
    address = raw[4:8] if sock.family == socket.AF_INET else raw[8:24]
    return socket.inet_ntop(sock.family, address), int.from_bytes(raw[2:4], "big")


def _in_family_of(sock: socket.socket, host: str) -> str:
    """Return an IPv4 address in the form that the socket takes, and make the socket able to use it."""
    if sock.family == socket.AF_INET:
        return host
    if sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return f"::ffff:{host}"


def _is_open(inodes: set[int]) -> bool:
    """Tell whether one of these Unix sockets still exists, and so still holds its name."""
    with open("/proc/net/unix", "rb") as rows:
        return bool(inodes) and any(row[6:7] == [b"%d" % inode] for row in map(bytes.split, rows) for inode in inodes)
