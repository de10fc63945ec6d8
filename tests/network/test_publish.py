"""Published ports, and the hint about servers on other ports."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from sandboxrun.linux.loop import Loop
from sandboxrun.linux.mounts import TcpServer, tcp_servers
from sandboxrun.network.hints import ServerWatch
from sandboxrun.network.ingress import Ingress, listen_on_host
from sandboxrun.threads import start_thread
from tests.support.box import WIDE

UPGRADE = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
# Each line of input moves this echo server to another address, and an empty one stops it.
SERVER = f"""
import socket, sys, threading

def echo(sock):
    with sock:
        while data := sock.recv(65536):
            sock.sendall({SWITCHING!r} if data == {UPGRADE!r} else data)
        sock.sendall(b"bye")

def serve(server):
    try:
        while True:
            threading.Thread(target=echo, args=(server.accept()[0],), daemon=True).start()
    except OSError:
        server.close()

port, server = int(sys.argv[1]), None
print("ready", flush=True)
for host in map(str.strip, sys.stdin):
    if server:
        server.shutdown(socket.SHUT_RDWR)
        thread.join()
    server = host and socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if server:
        assert server.getsockname()[1] == port
        (thread := threading.Thread(target=serve, args=(server,), daemon=True)).start()
        with socket.create_connection((host, port)) as own:
            own.sendall(b"!")
            assert own.recv(1) == b"!"
    print("ready", flush=True)
"""


def free_port():
    """A port below the ephemeral range, so that no client takes it meanwhile."""
    for port in range(20000 + os.getpid() % 1000 * 10, 32768):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def start_server(box, port, *flags):
    run = box.start(box.arguments(["python3", "-c", SERVER, str(port)], WIDE, flags))
    assert run.stdout.readline() == "ready\n", run.stderr.read()
    return run


def move(run, host):
    print(host, file=run.stdin, flush=True)
    assert run.stdout.readline() == "ready\n", run.stderr.read()


def connect(port, host="127.0.0.1"):
    return socket.create_connection((host, port), timeout=10)


def exchange(port, data, host="127.0.0.1"):
    """Send the data, close that direction, and return all that comes back."""
    with connect(port, host) as sock, sock.makefile("rb") as stream, ThreadPoolExecutor() as pool:
        answer = pool.submit(stream.read)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return answer.result()


def is_closed_at_once(port):
    with connect(port) as sock:
        return sock.recv(1) == b""


def test_a_published_port_follows_the_server_inside(each):
    port = free_port()
    run = start_server(each, port, "--publish", str(port))
    assert {server.host for server in tcp_servers() if server.port == port} == {"127.0.0.1", "::1"}
    for inside in ("127.0.0.1", "::1", "0.0.0.0", "::"):
        move(run, "")
        assert is_closed_at_once(port)
        move(run, inside)
        assert exchange(port, b"a") == exchange(port, b"a", "::1") == b"abye"
        assert all(server.host.startswith(("127.", "::1")) for server in tcp_servers() if server.port == port)
    large = os.urandom(8 << 20)
    assert exchange(port, large) == large + b"bye"
    with ExitStack() as stack:
        sockets = [stack.enter_context(connect(port)) for _ in range(50)]
        for sent, expected in ((UPGRADE, SWITCHING), (b"\x81\x02hi", b"\x81\x02hi")):
            for sock in sockets:
                sock.sendall(sent)
            assert all(sock.recv(1000) == expected for sock in sockets)
        result = each.finish(run)
        assert (result.code, "network.publish" in result.err) == (0, False)
        assert all(sock.recv(1) == b"" for sock in sockets)
    socket.create_server(("127.0.0.1", port)).close()
    assert not [server for server in tcp_servers() if server.port == port]


def test_a_taken_port_stops_the_run_before_it_begins(box):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as taken:
        result = box.stays_out("echo began", code=125, flags=["--publish", str(taken.getsockname()[1])])
    assert "it is in use on this machine" in result.err
    assert not result.out and "kept" not in result.err
    assert not list(box.state.glob("repos/*/runs/*"))


@pytest.mark.parametrize(
    ("flags", "policy", "cause"),
    [
        (["--publish", "80"], WIDE, "port 80 cannot be published: ports below 1024 are privileged"),
        (["--publish", "61808"], WIDE, "port 61808 cannot be published: the run uses it for its proxy"),
        ([], "network: {publish: [24680], forward: [24680]}\n", "`network.forward` or `network.allow` lists 24680"),
    ],
)
def test_a_port_that_cannot_be_published_is_explained(box, flags, policy, cause):
    result = box.stays_out("echo began", policy, code=125, flags=flags)
    assert cause in result.err and not result.out


@pytest.mark.parametrize("each", ["landlock"], indirect=True)
def test_a_server_of_the_host_cannot_stand_in_for_the_commands(each):
    port = free_port()
    attempts = f"[socket.socket().connect_ex((host, {port})) for host in ('127.0.0.1', '127.83.82.4')]"
    with socket.create_server(("127.83.82.4", port)):
        script = f'python3 -c "import errno, socket; assert {attempts} == [errno.ECONNREFUSED] * 2"'
        run = each.paused(script, flags=["--publish", str(port)])
        assert is_closed_at_once(port)
        assert each.finish(run, "go\n").code == 0


def test_a_server_on_another_port_gets_a_hint(each):
    each.launch_after(
        "from sandboxrun.sandbox import publishing; from sandboxrun.network import hints\n"
        "publishing._FIRST_LOOK_SECONDS = hints._LOOK_SECONDS = 0.02; hints._SLOWDOWN = 0"
    )
    port = free_port()
    run = start_server(each, port)
    move(run, "::1")
    hint = next(line for line in run.stderr if "a server inside" in line)
    if "landlock" in each.flags:
        assert f"answers at [::1]:{port}" in hint
        assert exchange(port, b"", "::1") == b"bye"
    else:
        assert f"--publish {port}" in hint and "network.publish" in hint
    assert each.finish(run).code == 0


def test_hints_are_few_and_only_for_servers_that_stay():
    staying = {TcpServer(port, host, 1) for port in (3000, 3001, 40000) for host in ("127.0.0.1", "::1")}
    many = {TcpServer(port, "::1", 2) for port in range(5000, 5010)}
    looks = [staying | {TcpServer(4000, "::1", inode)} for inode in range(3)] + [many, many]
    findings = []
    watch = ServerWatch(iter(looks).__next__, {3001}, False, Loop(), findings.append)
    for _ in looks:
        watch.look()
    assert [finding.message.partition("--publish ")[2][:4] for finding in findings] == ["3000", "5000", "5001"]


def test_a_short_run_imports_nothing_for_publishing(box):
    box.launch_after("sys.modules['sandboxrun.network.ingress'] = sys.modules['sandboxrun.network.hints'] = None")
    box.lands("true")


def test_lockdown_cuts_connections_and_admits_none():
    port, loop, exempt = free_port(), Loop(), None
    with ExitStack() as stack:
        inside = stack.enter_context(socket.create_server(("127.83.82.4", port)))
        ingress = Ingress(lambda port: [(socket.socket(), "127.83.82.4")], lambda: exempt, loop)
        stack.enter_context(closing(ingress)).serve(listen_on_host([port], (), stack))
        ended, end = map(stack.enter_context, socket.socketpair())
        stack.callback(start_thread("loop", lambda: loop.run_until_readable(ended.fileno())).join)
        stack.callback(end.close)
        inside.settimeout(10)
        for _ in range(2):
            exempt = None
            with connect(port) as client, inside.accept()[0] as server:
                server.sendall(b"!")
                assert client.recv(1) == b"!"
                exempt = ()
                assert client.recv(1) == server.recv(1) == b""
            assert is_closed_at_once(port)
