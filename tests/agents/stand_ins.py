"""A parent proxy on loopback that answers in the names of the providers, so that no real one is resolved or dialled."""

import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

NAMES = (
    "*.anthropic.com", "*.claude.com", "chatgpt.com", "*.openai.com", "*.googleapis.com", "*.eu-west-1.amazonaws.com",
    "*.services.ai.azure.com", "*.openai.azure.com", "*.bot.test",
)  # fmt: skip
NO_RESOLVER = """import socket
def only_loopback(host, *rest, resolve=socket.getaddrinfo, **options):
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise socket.gaierror("no name is resolved in a test")
    return resolve(host, *rest, **options)
socket.getaddrinfo = only_loopback
"""


def _tls_context(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=stand-in"
        f" -addext subjectAltName={','.join(f'DNS:{name}' for name in NAMES)} -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


@contextmanager
def provider_hosts(box, answer, setup=""):
    """`answer` gives a status, a content type and a body for each request. Yields the requests seen."""
    seen, context = [], _tls_context(box.root)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            with suppress(OSError), context.wrap_socket(self.connection, server_side=True) as inside:
                Handler(inside, self.client_address, self.server)

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
            request.url = self.headers["Host"] + self.path.partition("?")[0]
            seen.append(request)
            status, content_type, reply = answer(request)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        proxy = f"http://127.0.0.1:{server.server_port}"
        box.env |= {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        box.env |= {"SSL_CERT_FILE": str(box.root / "cert.pem")}
        box.env |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        box.launch_after(NO_RESOLVER + setup)
        try:
            yield seen
        finally:
            server.shutdown()
