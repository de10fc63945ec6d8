import gzip
import http.client
import threading
from base64 import b64encode
from urllib.parse import quote

import pytest

from sandboxrun.network import connections
from tests.network.rig import GATEWAY, KEY, PLACEHOLDER, connect_request, plan, read_all, read_until, reply

API = plan("other.test", upstream="http://api.test/v1/")
STARS = b"*" * len(KEY)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def basic(password):
    return "Basic " + b64encode(f"me:{password}".encode()).decode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def test_the_key_is_swapped_in_headers_and_the_query_alone(serve, start):
    rig = start(API, server := serve())
    sent = {"X-Api-Key": PLACEHOLDER, "Authorization": basic(PLACEHOLDER), "Host": "other.test"}
    rig.get(f"/{PLACEHOLDER}?key={PLACEHOLDER}", GATEWAY, sent, method="POST", body=iter([PLACEHOLDER.encode()])).read()
    [(path, headers, body)] = server.seen
    assert (path, body) == (f"/v1/{PLACEHOLDER}?key={quote(KEY, safe='')}", PLACEHOLDER.encode())
    assert [headers[name] for name in sent] == [KEY, basic(KEY), "api.test"]


@pytest.mark.parametrize("host", ["other.test", "api.test"])
def test_the_proxy_adds_no_key(serve, start, host):
    start(API, server := serve()).get(f"http://{host}/", headers={"X-Api-Key": PLACEHOLDER}).read()
    assert server.seen[0][1]["X-Api-Key"] == PLACEHOLDER


def test_a_client_that_ignores_no_proxy_reaches_the_gateway(serve, start):
    rig, sent = start(API, server := serve()), {"X-Api-Key": PLACEHOLDER}
    rig.get(f"http://127.0.0.1:{GATEWAY}/a", headers=sent).read()
    rig.get("/a", headers=sent, sock=rig.tunnel(f"localhost:{GATEWAY}")).read()
    assert [(path, headers["X-Api-Key"]) for path, headers, _ in server.seen] == [("/v1/a", KEY)] * 2


@pytest.mark.parametrize(
    "line", ["GET http://other.test/", "GET /../admin", "GET /a/%2e%2E%2fb", "GET @other.test/", "TRACE /"]
)
def test_no_request_steers_the_key_elsewhere(start, line):
    rig = start(API)
    assert rig.send(f"{line} HTTP/1.1\r\nHost: x\r\n\r\n".encode(), GATEWAY) == connections.bare_reply(403)
    assert rig.send(connect_request("other.test:443"), GATEWAY) == connections.bare_reply(400) and not rig.dialled


def test_a_redirect_is_not_followed_and_loses_the_key(serve, start):
    server = serve(lambda handler: reply(handler, KEY.encode(), ("Location", f"http://other.test/?{KEY}"), status=307))
    rig = start(API, server)
    answer = rig.get("/", GATEWAY)
    assert (answer.status, answer.read(), len(rig.dialled)) == (307, STARS, 1)
    assert answer.headers["Location"] == f"http://other.test/?{STARS.decode()}"


def test_a_stream_is_not_delayed_and_a_split_key_is_masked(serve, start):
    received = threading.Event()

    def stream(handler):
        handler.wfile.write(CHUNKED + chunk(b"data: 1\n\n" + KEY[:9].encode()))
        received.wait(10)
        handler.wfile.write(chunk(KEY[9:].encode()) + f"0\r\nTrailing: {KEY}\r\n\r\n".encode())

    sock = start(API, serve(stream)).connect(GATEWAY)
    sock.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
    read_until(sock, b"data: 1\n\n\r\n")
    received.set()
    assert read_all(sock) == chunk(STARS) + chunk(b"")


@pytest.mark.parametrize(("encoding", "expected"), [("gzip", (200, STARS)), ("br", (502, b""))])
def test_an_upstream_that_compresses_regardless(serve, start, encoding, expected):
    server = serve(lambda handler: reply(handler, gzip.compress(KEY.encode()), ("Content-Encoding", encoding)))
    answer = start(API, server).get("/", GATEWAY, {"Accept-Encoding": "gzip, br"})
    assert (answer.status, answer.read()) == expected and not answer.headers["Content-Encoding"]
    assert server.seen[0][1].get_all("Accept-Encoding") == ["identity"]


def test_a_reply_that_is_cut_short_looks_cut_short(serve, start):
    def cut(handler):
        handler.wfile.write(CHUNKED + chunk(b"half"))
        handler.close_connection = True

    with pytest.raises(http.client.IncompleteRead):
        start(API, serve(cut)).get("/", GATEWAY).read()


@pytest.mark.parametrize(("server_closes", "connections"), [("keep-alive", 1), ("close", 3)])
def test_the_upstream_connection_is_reused_while_it_lasts(serve, start, server_closes, connections):
    rig = start(API, server := serve(lambda handler: reply(handler, b"ok", ("Connection", server_closes))))
    sock = rig.connect(GATEWAY)
    assert [rig.get("/", sock=sock).read() for _ in range(3)] == [b"ok"] * 3
    assert server.connections == connections and rig.close()[0].requests == 3


def test_the_upstream_learns_that_the_command_hung_up(serve, start, monkeypatch):
    monkeypatch.setattr(connections, "HANG_UP_CHECK_SECONDS", 0.01)
    ended = threading.Event()
    rig = start(API, serve(raw=lambda sock: read_all(sock) and ended.set()))
    assert rig.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", GATEWAY) == b""
    assert ended.wait(5) and not rig.findings


@pytest.mark.parametrize(
    ("host", "variable", "status"),
    [
        ("api.test", "SSL_CERT_FILE", 200),
        ("api.test", "NODE_EXTRA_CA_CERTS", 200),
        ("api.test", "UNRELATED", 502),
        ("wrong.test", "SSL_CERT_FILE", 502),
    ],
)
def test_an_https_upstream_is_verified(serve, start, certificate, host, variable, status):
    rig = start(plan(upstream=f"https://{host}", environ={variable: certificate[0]}), serve(tls=certificate[1]))
    assert rig.get("/", GATEWAY).status == status
    assert ("certificate verify failed" in rig.told()) is (status == 502)


@pytest.mark.parametrize(
    "broken",
    [
        plan(upstream="http://api.test", secrets={PLACEHOLDER: KEY + "\n"}),
        plan(upstream="http://me:invented@api.test"),
        plan(upstream="api.test"),
        API,
    ],
)
def test_a_failure_is_told_without_the_key(serve, start, broken):
    rig = start(broken, serve(raw=lambda sock: sock.sendall(sock.recv(9999))))
    assert rig.get(f"/?{PLACEHOLDER}", GATEWAY, {"X-Api-Key": PLACEHOLDER}).status == 502
    assert rig.findings and "invented" not in rig.told() + repr(broken)
