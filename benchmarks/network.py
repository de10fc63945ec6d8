"""What the proxy, the gateway and a published port cost, on loopback: python benchmarks/network.py"""

import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

import h11

from sandboxrun.network.egress import Egress
from sandboxrun.network.guard import Guard
from sandboxrun.network.plan import Gateway, GuardPlan, NetworkPlan
from sandboxrun.network.targets import gateway_target
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import parse_rules
from sandboxrun.secrets.detectors import KnownSecrets, Secret

STREAMS, SAMPLES, MEGABYTES = 200, 300, 1000
REQUEST = b"GET /%s HTTP/1.1\r\nHost: x\r\nX-Api-Key: placeholder\r\n\r\n"
FIRST_EVENT = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n"
END = b"0\r\n\r\n"
# This stands for `run_upstream` inside a sandbox, which cannot import this file.
SERVER = f"""
import socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(flush=True)
while True:
    with listener.accept()[0] as sock:
        while (request := sock.recv(65536)) not in (b"", bytes(1)):
            sock.sendall({FIRST_EVENT + END!r})
        if request:
            block = bytes(1_000_000)
            for _ in range({MEGABYTES}):
                sock.sendall(block)
            break
"""


def accept_forever(listener, handle):
    while True:
        handle(listener.accept()[0])


def run_upstream(listener):
    everyone = threading.Barrier(STREAMS)

    def answer(sock):
        with sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := sock.recv(65536):
                if request == b"\0":
                    block = bytes(1_000_000)
                    for _ in range(MEGABYTES):
                        sock.sendall(block)
                    return
                sock.sendall(FIRST_EVENT)
                if request.startswith(b"GET /hold"):
                    everyone.wait()  # no stream ends until all are open
                sock.sendall(END)

    accept_forever(listener, lambda sock: threading.Thread(target=answer, args=(sock,)).start())


def run_egress(upstream, proxy, gateway):
    at = f"127.0.0.1:{port(upstream)}"
    api = Gateway(port(gateway), f"http://{at}", {"placeholder": "sk-invented-0123456789"})
    egress = Egress(NetworkPlan(port(proxy), (parse_rules(at),), (api,), (), {}, None), print)
    threading.Thread(target=accept_forever, args=(proxy, lambda sock: egress.serve(sock, port(proxy)))).start()
    accept_forever(gateway, lambda sock: egress.serve(sock, port(gateway)))


def port(listener):
    return listener.getsockname()[1]


def connect(listener):
    return socket.create_connection(listener.getsockname(), timeout=30)


def read_until(sock, mark, data=b""):
    while mark not in data:
        if not (more := sock.recv(65536)):
            raise ConnectionError(data)
        data += more
    return data


def first_byte_ms(listener, *, kept):
    times, sock = [], connect(listener)
    for _ in range(SAMPLES):
        started = time.perf_counter()
        if not kept:
            sock.close()
            sock = connect(listener)
        sock.sendall(REQUEST % b"")
        data = read_until(sock, b"data: 1")
        times.append(time.perf_counter() - started)
        read_until(sock, END, data)
    sock.close()
    return statistics.median(times) * 1000


def tunnel_mb_per_second(proxy, upstream):
    with connect(proxy) as sock:
        sock.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\nHost: x\r\n\r\n" % port(upstream))
        read_until(sock, b"\r\n\r\n")
        return mb_per_second(sock)


def mb_per_second(sock):
    started, buffer = time.perf_counter(), bytearray(1 << 20)
    sock.sendall(b"\0")
    return sum(iter(lambda: sock.recv_into(buffer), 0)) / 1e6 / (time.perf_counter() - started)


def measure_server(isolation):
    """Return the times to the first byte on a new and a kept connection, and the throughput. None is no sandbox."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    argv = ["python3", "-c", SERVER, str(address[1])]
    if isolation:
        argv[:0] = [sys.executable, "-I", "-m", "sandboxrun", "--isolation", isolation, "--publish", argv[-1], "--"]
    with tempfile.TemporaryDirectory() as home:
        (repo := Path(home, "repo")).mkdir()
        environ, listener = {"PATH": "/usr/bin:/bin", "HOME": home}, SimpleNamespace(getsockname=lambda: address)
        with subprocess.Popen(argv, cwd=repo, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
            run.stdout.readline()
            times = first_byte_ms(listener, kept=False), first_byte_ms(listener, kept=True)
            with connect(listener) as sock:
                return *times, mb_per_second(sock)


def streams_held(gateway):
    streams = [connect(gateway) for _ in range(STREAMS)]
    for sock in streams:
        sock.sendall(REQUEST % b"hold")
    return sum(b"data: 1" in read_until(sock, END) for sock in streams)


def inspection_ms():
    """A megabyte of the standard library's source, as tool results in a request to a model."""
    files = sorted(Path(socket.__file__).parent.glob("*.py"))
    results = [{"type": "tool_result", "content": file.read_text()[:20_000]} for file in files[::2]]
    while len(prompt := json.dumps({"messages": [{"role": "user", "content": results}]}).encode()) > 1_020_000:
        results.pop()
    known = KnownSecrets(Secret(b"invented-%d-5f1c0e7a9b3d42c8" % number, "KEY") for number in range(3))
    api = Gateway(2, "http://127.0.0.1:3", {}, is_model=True)
    plan = NetworkPlan(1, (), (api,), (), {}, None, guard=GuardPlan(find_known=known.find))
    request = h11.Request(method="POST", target="/", headers=[("Host", "x"), ("Content-Length", str(len(prompt)))])
    guard, target = Guard(plan, TrafficLog(lambda finding: None)), gateway_target(plan, api, request)
    times = timeit.repeat(lambda: list(guard.outbound(target, request, iter([prompt]))), number=1, repeat=21)
    return len(prompt), statistics.median(times) * 1000


def main():
    upstream, proxy, gateway = (socket.create_server(("127.0.0.1", 0), backlog=512) for _ in range(3))
    processes = multiprocessing.get_context("fork")
    processes.Process(target=run_upstream, args=(upstream,), daemon=True).start()
    processes.Process(target=run_egress, args=(upstream, proxy, gateway), daemon=True).start()
    for name, kept in (("new connection", False), ("kept connection", True)):
        added = first_byte_ms(gateway, kept=kept) - first_byte_ms(upstream, kept=kept)
        print(f"gateway, {name}: {added:.2f} ms added to the first byte (median of {SAMPLES})")
    print(f"tunnel: {tunnel_mb_per_second(proxy, upstream):.0f} MB/s")
    print(f"concurrent streams: {streams_held(gateway)} of {STREAMS} held")
    print("guard: a prompt of {:,} bytes inspected in {:.1f} ms".format(*inspection_ms()))
    for isolation in (None, "bwrap", "landlock"):
        figures = "{:.2f} ms to the first byte of a new connection, {:.2f} ms of a kept one, {:.0f} MB/s"
        name = f"published port, {isolation}" if isolation else "the same server without a sandbox"
        print(f"{name}: {figures.format(*measure_server(isolation))}")


if __name__ == "__main__":
    main()
