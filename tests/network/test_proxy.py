import socket
import ssl
from base64 import b64encode

import pytest

from sandboxrun.network import connections, session
from sandboxrun.network.plan import Contact
from tests.network.rig import PUBLIC, connect_request, echo, plan, read_all, read_until, reply

GET = b"GET http://a.test/ HTTP/1.1\r\nHost: a.test\r\n"
POST = GET.replace(b"GET", b"POST")


def test_the_checked_address_is_dialled_and_the_url_decides(serve, start):
    rig = start(plan("a.test"), server := serve())
    claims = {"Host": "b.test", "X-Forwarded-For": "x", "X_Real_IP": "x", "Forwarded": "x", "Proxy-Authorization": "x"}
    assert rig.get("http://A.test./x?y", headers={**claims, "Connection": "hop", "Hop": "x", "Kept": "1"}).status == 200
    [(path, headers, _)] = server.seen
    assert (path, dict(headers)) == ("/x?y", {"Host": "a.test", "Accept-Encoding": "identity", "Kept": "1"})
    assert (rig.resolved, rig.dialled) == (["a.test"], [(PUBLIC, 80)])


def test_a_denied_name_is_told_once_and_never_resolved(start):
    rig = start(plan("a.test"))
    for _ in range(2):
        assert rig.send(connect_request("b.test:443")) == connections.bare_reply(403)
    assert [(finding.rule, finding.action) for finding in rig.findings] == [("network.allow", "warn")]
    assert not rig.resolved and rig.close() == (Contact("b.test", 443, False, 2, 0, 0),)


@pytest.mark.parametrize(
    "authority", ["a.test@b.test:80", "2130706433:80", "[::ffff:7f00:1]:80", "a.test", "in.test:80"]
)
def test_odd_and_inward_destinations_are_never_dialled(start, authority):
    rig = start(plan("*.test"), names={"in.test": ["127.0.0.1"]})
    assert rig.send(connect_request(authority)) == connections.bare_reply(403)
    assert rig.findings and not rig.dialled


@pytest.mark.parametrize(("addresses", "why"), [([], "not known"), ([PUBLIC], "refused")])
def test_an_unreachable_host_is_told(start, addresses, why):
    rig = start(plan("a.test"), names={"a.test": addresses})
    assert rig.send(GET + b"\r\n") == connections.bare_reply(502)
    assert "cannot reach a.test:80" in rig.told() and why in rig.told()
    assert rig.close() == (Contact("a.test", 80, True, 0, 0, 0),)


def test_the_next_address_is_tried(serve, start):
    rig = start(plan("a.test"), serve(), names={"a.test": ["2606:4700::1111", PUBLIC]})
    assert rig.get("http://a.test/").read() == b"pong"


def test_each_pipelined_request_is_judged(serve, start):
    rig = start(plan("a.test"), server := serve())
    replies = rig.send((GET + b"\r\n") * 2 + GET.replace(b"//a", b"//b") + b"\r\n")
    assert replies.count(b"pong") == len(server.seen) == 2 and replies.endswith(connections.bare_reply(403))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\3\1 nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n", 400),
        (GET + b"Big: " + b"x" * 100_000 + b"\r\n\r\n", 431),
        (POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx", 400),
        (POST + b"Transfer-Encoding: gzip\r\n\r\n", 501),
    ],
    ids=range(6),
)
def test_bad_requests_go_nowhere(start, data, status):
    rig = start(plan("a.test"))
    assert rig.send(data) == connections.bare_reply(status) and not rig.dialled


def test_a_slow_head_is_refused_but_a_slow_body_is_not(serve, start, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.1)
    rig = start(plan("a.test"), server := serve())
    slow_body, slow_head = rig.connect(), rig.connect()
    slow_body.sendall(POST + b"Content-Length: 2\r\nConnection: content-length\r\nExpect: 100-continue\r\n\r\n")
    assert read_until(slow_body, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
    slow_head.sendall(GET)
    assert read_all(slow_head) == connections.bare_reply(408)
    slow_body.sendall(b"hi")
    assert read_until(slow_body, b"pong").startswith(b"HTTP/1.1 200") and server.seen[0][2] == b"hi"


def test_an_early_answer_to_an_upload_arrives(serve, start):
    def refuse(sock):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(connections.bare_reply(401))

    rig = start(plan("a.test"), serve(raw=refuse))
    assert rig.get("http://a.test/", method="POST", body=bytes(8 << 20)).status == 401


def test_tls_passes_only_under_the_tunnels_own_name(serve, start, certificate):
    rig = start(plan("api.test:443", "b.test"), server := serve(tls=certificate[1]))
    context = ssl.create_default_context(cafile=certificate[0])
    with context.wrap_socket(rig.tunnel("api.test:443"), server_hostname="api.test") as sock:
        assert rig.get("/", sock=sock).read() == b"pong"
    with pytest.raises(OSError):
        context.wrap_socket(rig.tunnel("b.test:443"), server_hostname="api.test")
    assert len(server.seen) == 1 and "TLS for another host, api.test" in rig.told()


def test_http_in_a_tunnel_is_read_as_http(serve, start):
    rig = start(plan("a.test"), server := serve())
    sock = rig.tunnel("a.test:80")
    assert rig.get("/", headers={"Host": "a.test", "Via": "x"}, sock=sock).read() == b"pong"
    assert rig.get("/", headers={"Host": "b.test"}, sock=sock).status == 403
    assert ["Via" in headers for _, headers, _ in server.seen] == [False] and len(rig.dialled) == 1


@pytest.mark.parametrize("data", [b"\0\1binary", b"PING"])
@pytest.mark.parametrize(("entry", "passes"), [("a.test:443", True), ("a.test", False), ("*.test:443", False)])
def test_another_protocol_needs_an_exact_entry(serve, start, entry, passes, data):
    rig = start(plan(entry), serve(raw=echo))
    assert rig.send(connect_request("a.test:443") + data).endswith(data) is passes
    assert ("neither TLS nor HTTP" in rig.told()) is not passes


def test_an_opening_that_only_looks_like_http_does_not_hang(serve, start, monkeypatch):
    monkeypatch.setattr(session, "UNDECIDED_SECONDS", 0.01)
    sock = start(plan("a.test:7"), serve(raw=echo)).tunnel("a.test:7")
    sock.sendall(b"PING")
    assert sock.recv(4) == b"PING"


def test_a_server_may_speak_first_under_an_exact_entry(serve, start):
    rig = start(plan("a.test:22"), serve(raw=lambda sock: sock.sendall(b"SSH-2.0\r\n")))
    assert read_all(rig.tunnel("a.test:22")) == b"SSH-2.0\r\n"


@pytest.mark.parametrize(("entry", "answer"), [("a.test:80", b"frame"), ("a.test", b"plain")])
def test_an_upgrade_needs_an_exact_entry(serve, start, entry, answer):
    def upgrade(handler):
        if not handler.headers["Upgrade"]:
            return reply(handler, b"plain")
        handler.wfile.write(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: other\r\n\r\n")
        return echo(handler.connection)

    sock = start(plan(entry), serve(upgrade)).connect()
    sock.sendall(GET + b"Connection: Upgrade\r\nUpgrade: other\r\n\r\n")
    if b"101" in read_until(sock, b"\r\n"):
        sock.sendall(b"frame")
    assert read_until(sock, answer).endswith(answer)


def test_a_forwarded_port_carries_any_bytes_and_half_closes(serve, start):
    rig = start(plan(forwards=(5432,)), serve(raw=lambda sock: sock.sendall(read_all(sock) * 2)))
    assert rig.send(b"\0ab", 5432) == b"\0ab\0ab" and rig.dialled == [("127.0.0.1", 5432)]
    assert rig.close() == (Contact("localhost", 5432, True, 1, 3, 6, "opaque"),)


def test_a_forwarded_port_with_no_server_is_told_and_gets_no_http(start):
    rig = start(plan(forwards=(5432,)))
    assert rig.send(b"x", 5432) == b"" and "cannot reach localhost:5432" in rig.told()


LOGIN = "Basic " + b64encode(b"me:invented p@ss").decode()
COMPANY = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://me:invented%20p%40ss@corp.test:8080")


def test_a_tunnel_is_chained_to_the_company_proxy(serve, start):
    def tunnel(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nbanner")
        handler.connection.shutdown(socket.SHUT_WR)

    rig = start(plan("a.test:22", environ=COMPANY), company := serve(tunnel))
    assert read_all(rig.tunnel("a.test:22")) == b"banner" and rig.dialled == [(PUBLIC, 8080)]
    assert (company.seen[0][0], company.seen[0][1]["Proxy-Authorization"]) == ("a.test:22", LOGIN)


def test_the_company_password_is_masked_in_its_error_page(serve, start):
    company = serve(lambda handler: reply(handler, handler.headers["Proxy-Authorization"].encode(), status=503))
    rig = start(plan("a.test", environ=COMPANY), company, names={"a.test": []})
    assert rig.get("http://a.test/x").read().startswith(b"Basic " + b"*" * 20)
    assert (company.seen[0][0], company.seen[0][1]["Proxy-Authorization"]) == ("http://a.test/x", LOGIN)


@pytest.mark.parametrize("data", [GET + b"\r\n", connect_request("a.test:443")])
def test_a_company_proxy_that_wants_a_login_is_the_operators_business(serve, start, data):
    rig = start(plan("a.test", environ=COMPANY), serve(lambda handler: reply(handler, b"", status=407)))
    assert rig.send(data) == connections.bare_reply(502)
    assert "407" in rig.told() and "invented" not in rig.told()


def test_a_company_proxy_does_not_open_internal_addresses(start):
    rig = start(plan("a.test", environ=COMPANY), names={"a.test": ["127.0.0.1"]})
    assert rig.get("http://a.test/").status == 403 and not rig.dialled
