"""An Egress, and servers for it to reach, all on loopback."""

import http.client
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sandboxrun.network.egress import Egress
from sandboxrun.network.plan import Gateway, NetworkPlan
from sandboxrun.policy.hosts import parse_rules

PROXY, GATEWAY = 3128, 3129  # ports inside the sandbox: only numbers here
PUBLIC = "93.184.216.34"  # what the stub resolver answers; the stub dialer never goes there
KEY, PLACEHOLDER = "sk-invented/key+0123456789", "placeholder-0001"


def plan(*allow, upstream=None, secrets=None, forwards=(), environ=None, policy_file=None):
    rules = (tuple(rule for entry in allow for rule in parse_rules(entry)),) if allow else ()
    gateways = (Gateway(GATEWAY, upstream, {PLACEHOLDER: KEY} if secrets is None else secrets),) if upstream else ()
    return NetworkPlan(PROXY, rules, gateways, forwards, environ or {}, policy_file)


def pong(handler):
    reply(handler, b"pong")


def reply(handler, body, *headers, status=200):
    handler.send_response(status)
    for name, value in (*headers, ("Content-Length", len(body))):
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            self.server.raw(self.connection) if self.server.raw else super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding"):
            while size := int(self.rfile.readline() or b"0", 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        self.server.seen.append((self.path, self.headers, body))
        self.server.answer(self)

    do_POST = do_CONNECT = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Answers HTTP with `answer(handler)`, or any protocol with `raw(socket)`."""

    request_queue_size = 512

    def __init__(self, answer=pong, raw=None, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.raw, self.seen, self.connections = answer, raw, [], 0
        self.port, self.at = self.server_port, f"127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class would look its own name up
        self.server_port = self.socket.getsockname()[1]

    def close(self):
        self.shutdown()
        self.server_close()


class Rig:
    """Every name resolves through `names`; every dial goes to `server`, or is refused."""

    def __init__(self, plan, server=None, names=None):
        self.findings, self.resolved, self.dialled, self.sockets = [], [], [], []
        self.server, self.names = server, names or {}
        self.egress = Egress(plan, self.findings.append, resolve=self.resolve, connect=self.dial)

    def resolve(self, name):
        self.resolved.append(name)
        if not (addresses := self.names.get(name, [PUBLIC])):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return addresses

    def dial(self, sock, address):
        self.dialled.append(address)
        if self.server is None or sock.family != socket.AF_INET:
            raise ConnectionRefusedError(111, "Connection refused")
        sock.connect(("127.0.0.1", self.server.port))

    def connect(self, port=PROXY):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            inside = socket.create_connection(listener.getsockname(), timeout=5)
            inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.egress.serve(listener.accept()[0], port)
        self.sockets.append(inside)
        return inside

    def http(self, port=PROXY, sock=None):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.sock, connection.auto_open = sock or self.connect(port), False
        return connection

    def get(self, target, port=PROXY, headers=None, sock=None, method="GET", body=None):
        connection = self.http(port, sock)
        connection.request(method, target, body, headers or {})
        return connection.getresponse()

    def send(self, data, port=PROXY):
        sock = self.connect(port)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return read_all(sock)

    def tunnel(self, authority):
        sock = self.connect()
        sock.sendall(connect_request(authority))
        assert read_until(sock, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        return sock

    def told(self):
        return "\n".join(finding.message for finding in self.findings)

    def close(self):
        contacts = self.egress.close()
        for sock in self.sockets:
            sock.close()
        return contacts


def connect_request(authority):
    return f"CONNECT {authority} HTTP/1.1\r\nHost: x\r\n\r\n".encode("latin-1")


def read_until(sock, end):
    data = b""
    while not data.endswith(end) and (more := sock.recv(1)):
        data += more
    return data


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)
