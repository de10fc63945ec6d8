"""What reading inside TLS costs, beside mitmproxy with streaming on: python benchmarks/tls.py PATH/TO/mitmdump"""

import json
import multiprocessing
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from sandboxrun.network.authority import current_authority
from sandboxrun.network.certificates import make_certificate

ROUNDS, BLOCK = 5, bytes(1_000_000)
# The same client runs directly, through mitmproxy and inside a sandbox. It does one task for each line of its input.
CLIENT = """
import json, os, socket, ssl, statistics, sys, time
port, proxy = int(sys.argv[1]), os.environ.get("HTTPS_PROXY", "").rpartition(":")[2]
context = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])

def connect():
    sock = socket.create_connection(("127.0.0.1", int(proxy or port)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if proxy:
        sock.sendall(b"CONNECT localhost:%d HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n" % port)
        sock.recv(4096)
    return context.wrap_socket(sock, server_hostname="localhost")

def get(sock, size, buffer=bytearray(1 << 16)):
    sock.sendall(b"GET /%d HTTP/1.1\\r\\nHost: localhost:%d\\r\\nAccept: */*\\r\\n\\r\\n" % (size, port))
    left = size - len(sock.recv(1 << 16).partition(b"\\r\\n\\r\\n")[2])
    while left:
        left -= sock.recv_into(buffer) or sys.exit("the reply is cut short")

def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began

def afresh():
    with connect() as sock:
        get(sock, 1000)

afresh()
for task in map(str.strip, sys.stdin):
    with connect() as sock:
        if task == "requests":
            result = 1000 / seconds(lambda: [get(sock, 1000) for _ in range(1000)])
        elif task == "connection":
            result = 1000 * statistics.median(seconds(afresh) for _ in range(100))
        else:
            result = int(task) / seconds(lambda: get(sock, int(task) * 1_000_000))
    print(json.dumps(result), flush=True)
"""


def serve(listener, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    def answer(raw):
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), context.wrap_socket(raw, server_side=True) as sock:
            while request := sock.recv(65536):
                size = int(request.split()[1][1:])
                kind, body = (b"json", b"[12, 345]\n" * 100) if size == 1000 else (b"octet-stream", b"")
                sock.sendall(
                    b"HTTP/1.1 200 OK\r\nContent-Type: application/%s\r\nContent-Length: %d\r\n\r\n%s"
                    % (kind, size, body)
                )
                for _ in range(size // len(BLOCK)):
                    sock.sendall(BLOCK)

    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


def start_mitmproxy(program, home, trusted):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = [f"confdir={home}", f"ssl_verify_upstream_trusted_ca={trusted}", "stream_large_bodies=1"]
    argv = [program, "-q", "--listen-host", "127.0.0.1", "-p", str(port), *(f"--set={each}" for each in settings)]
    process = subprocess.Popen(argv, env={"HOME": str(home)})
    while process.poll() is None:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.1)
    return process, {"HTTPS_PROXY": f"http://127.0.0.1:{port}", "SSL_CERT_FILE": f"{home}/mitmproxy-ca-cert.pem"}


def ask(client, task):
    print(task, file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


def peak_megabytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000


def compare(clients):
    for task, unit in (("requests", "requests a second"), ("500", "MB/s"), ("connection", "ms for a new connection")):
        rounds = [{name: ask(client, task) for name, client in clients.items()} for _ in range(ROUNDS)]
        print(f"{unit}:", ", ".join(f"{name} {statistics.median(r[name] for r in rounds):,.1f}" for name in clients))
    before = peak_megabytes(clients["sandboxrun"])
    ask(clients["sandboxrun"], 2000)
    print(
        f"peak memory: {before:.1f} MB before a download of 2 GB, {peak_megabytes(clients['sandboxrun']):.1f} MB after"
    )


def main():
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        home, port, authority = Path(folder), listener.getsockname()[1], current_authority(f"{folder}/server")
        (repo := home / "repo").mkdir()
        (certificate := home / "server.pem").write_bytes(make_certificate(authority, "localhost"))
        (policy := home / "policy.yaml").write_text(
            f"version: 1\nnetwork: {{allow: [{{host: 'localhost:{port}', methods: [GET]}}]}}\n"
        )
        multiprocessing.get_context("fork").Process(target=serve, args=(listener, certificate), daemon=True).start()
        environ = {"PATH": "/usr/bin:/bin", "HOME": folder, "SSL_CERT_FILE": f"{authority}/certificate.pem"}
        mitmproxy, through = start_mitmproxy(sys.argv[1], home, environ["SSL_CERT_FILE"])
        confined = [sys.executable, "-I", "-m", "sandboxrun", "--quiet", "--policy", str(policy), "--"]
        ways = {"direct": ([], {}), "mitmproxy": ([], through), "sandboxrun": (confined, {})}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        clients = {
            name: subprocess.Popen([*prefix, "python3", "-c", CLIENT, str(port)], cwd=repo, env=environ | more, **pipes)
            for name, (prefix, more) in ways.items()
        }
        try:
            compare(clients)
        finally:
            for client in clients.values():
                client.communicate()
            mitmproxy.terminate()
            mitmproxy.wait()


if __name__ == "__main__":
    main()
