"""Reading inside TLS: the guard, methods and paths, keys for hosts, WebSockets and the authority."""

import os
import ssl
import time
from base64 import b64encode
from http.client import IncompleteRead

import pytest
from msgspec.structs import replace

from sandboxrun.network.authority import current_authority
from sandboxrun.network.plan import GuardPlan, HostKey
from sandboxrun.network.routes import RequestLine, rules_fault
from sandboxrun.policy.hosts import Destination, HostEntry, parse_rules
from tests.network.rig import GATEWAY, KEY, PLACEHOLDER, echo, plan, read_all, read_until, reply

KNOWN = b"known-5f1c0e7a9b3d42c8"
SHAPE = "ghp_" + "a1B2c3D4e5F6" * 3
UPGRADE = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
KEYS = (HostKey(parse_rules("api.test"), {PLACEHOLDER: KEY}),)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return current_authority(str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def site(serve, start, certificate, authority):
    """Start a TLS server as api.test, and a proxy to it. `rig.open()` connects as a client in the sandbox would."""

    def make(*allow, answer=None, given=(), **changes):
        guard = GuardPlan(find_known=lambda data: ["a known value"] * (KNOWN in data), given=given)
        whole = plan(*allow or ["api.test"], environ={"SSL_CERT_FILE": certificate[0]})
        server = serve(*filter(None, [answer]), tls=certificate[1])
        rig = start(replace(whole, authority=authority, guard=guard, **changes), server)
        context = ssl.create_default_context(cafile=f"{authority}/certificate.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        rig.open = lambda host="api.test": context.wrap_socket(rig.tunnel(f"{host}:443"), server_hostname=host)

        def ask(target="/", headers=None, host="api.test", **options):
            rig.sockets.append(sock := rig.open(host))
            return rig.get(target, headers={"Host": host} | (headers or {}), sock=sock, **options)

        rig.ask = ask
        return rig

    return make


def frame(payload, first=0x81, key=b"abcd"):
    return (
        bytes([first, 0x80 * bool(key) | len(payload)])
        + key
        + bytes(b ^ (key or b"\0")[n % (len(key) or 1)] for n, b in enumerate(payload))
    )


def switch(then):
    def answer(handler):
        if not handler.headers["Upgrade"]:
            return reply(handler, b"plain")
        handler.wfile.write(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        return then(handler.connection)

    return answer


def test_requests_share_a_connection_and_large_bodies_pass_whole(site):
    data = os.urandom(5 << 20)
    rig = site(answer=lambda handler: reply(handler, data, ("Content-Type", "application/octet-stream")))
    with rig.open() as sock:
        for method in ("POST", "GET", "POST"):
            assert rig.get("/", headers={"Host": "api.test"}, sock=sock, method=method, body=data).read() == data
    assert [body for _, _, body in rig.server.seen] == [data] * 3 and rig.server.connections == 1
    assert [(each.mode, each.methods, each.requests) for each in rig.close()] == [("inspected", ("POST", "GET"), 3)]


def test_a_download_that_is_cut_short_fails(site):
    def cut(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9000000\r\n\r\n" + bytes(1 << 20))
        handler.close_connection = True

    with pytest.raises(IncompleteRead):
        site(answer=cut).ask().read()


def test_a_stream_is_passed_on_as_it_comes(site):
    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
        handler.rfile.read(1)

    assert site(answer=stream).ask().read1() == b"first"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"method": "POST", "body": b64encode(b"key=" + KNOWN + b"&more=1")}, 403),
        ({"method": "POST", "body": SHAPE}, 403),
        ({"headers": {"Authorization": f"Bearer {KNOWN.decode()}"}}, 403),
        ({"target": f"/?token={KNOWN.decode()}"}, 403),
        ({"target": f"/?q={SHAPE}"}, 403),
        ({"headers": {"Authorization": f"Bearer {SHAPE}"}}, 200),
        ({"target": "/?X-Amz-Credential=AKIA" + "Q3ZK7WM2JD5RT6YB%2F2027"}, 200),
        ({"headers": {"Idempotency-Key": SHAPE}}, 403),
        ({"headers": {"X-Note": SHAPE, "Cookie": "a=b"}}, 403),
        ({"target": f"/?key={SHAPE}"}, 403),
        ({"headers": {"Host": "b.test"}}, 403),
        ({"target": "https://b.test/"}, 403),
        ({"target": "http://api.test:443/"}, 403),
    ],
)
def test_the_guard_reads_each_part_and_the_host_must_agree(site, request_, status):
    rig = site("api.test", "b.test")
    assert (rig.ask(**request_).status, len(rig.server.seen)) == (status, int(status == 200))


def test_a_value_that_the_policy_hands_over_may_be_sent(site):
    assert site(given=(KNOWN,)).ask(method="POST", body=KNOWN, headers={"X-Key": KNOWN}).status == 200


def test_a_server_with_another_name_gets_nothing(site):
    rig = site("b.test")
    assert rig.ask(host="b.test").status == 502 and not rig.server.seen and "b.test" in rig.told()


def test_a_client_that_pins_gets_a_hint_and_works_once_the_host_is_opaque(site, certificate):
    pinned = ssl.create_default_context(cafile=certificate[0])
    rig = site(policy_file="mine.yaml")
    with pytest.raises(ssl.SSLError):
        pinned.wrap_socket(rig.tunnel("api.test:443"), server_hostname="api.test")
    rig.close()
    assert "`opaque: ['api.test']`" in rig.told()
    rig = site(opaque=parse_rules("api.test"))
    with pinned.wrap_socket(rig.tunnel("api.test:443"), server_hostname="api.test") as sock:
        assert rig.get("/", sock=sock).read() == b"pong"
    assert rig.close()[0].mode == "opaque"


def test_a_limit_outranks_opaque_and_each_layer_narrows(site):
    layers = parse_rules(HostEntry("api.test", ("GET", "POST"))), parse_rules(HostEntry("api.test", None, ("/a",)))
    rig = site(opaque=parse_rules("api.test"), allow=layers, narrowed_by=("later.yaml",))
    statuses = [rig.ask(path, method=method).status for method, path in (("POST", "/a"), ("PUT", "/a"), ("GET", "/b"))]
    assert statuses == [200, 403, 403] and "in later.yaml" in rig.told()


@pytest.mark.parametrize(
    ("entry", "line", "passes"),
    [
        *(("/repos/**", f"GET {path}", True) for path in ("/repos", "/repos/a/b/", "/%72epos/a%20b", "/repos/@a%2fb")),
        *(
            ("/repos/**", f"GET {path}", False)
            for path in [
                "/reposx",
                "/Repos/a",
                "//repos/a",
                "/repos/../a",
                "/repos/%2e%2e/a",
                "/repos/..%2fa",
                "/repos/%252e%252e/a",
                "/repos/..;/a",
                "/repos/..%5ca",
                "/repos/%c0%ae%c0%ae/a",
                "/repos/..%20/a",
                "/repos%2fa",
                "/repos/a%00",
                "/repos/a?_method=PUT",
                "/a?/repos",
            ]
        ),
        ("/a/*/c", "GET /a/b%2fx/c", False),
        ("/**/c", "GET /a/b/c", True),
        ("@npm", "GET /@scope%2fname", True),
        ("@npm", "POST /-/npm/v1/security/advisories/bulk", True),
        ("@npm", "PUT /name", False),
        ("@npm", "POST /-/npm/v1/tokens", False),
        ("@github", "POST /a/b.git/git-upload-pack", True),
        ("@github", "POST /a/b.git/git-receive-pack", False),
        ("@github", "POST /a/b.git/git-receive-pack?/a/b/git-upload-pack", False),
    ],
)
def test_methods_and_paths(entry, line, passes):
    rules = parse_rules(entry if entry[0] == "@" else HostEntry("a.test", ("GET",), (entry,)))
    assert (rules_fault(rules, Destination(rules[0].host, 443), RequestLine(*line.split())) is None) == passes


def test_a_key_is_added_over_tls_alone_and_masked_in_the_reply(site, serve, start):
    rig = site(answer=lambda handler: reply(handler, KEY.encode(), ("X-Echo", KEY)), keys=KEYS)
    basic = "Basic " + b64encode(f"user:{PLACEHOLDER}".encode()).decode()
    answer = rig.ask(f"/?key={PLACEHOLDER}", {"Authorization": basic, "X-Key": PLACEHOLDER})
    assert answer.read().decode() == answer.headers["X-Echo"] == "*" * len(KEY)
    path, headers, _ = rig.server.seen[0]
    assert PLACEHOLDER not in path and headers["X-Key"] == KEY
    assert headers["Authorization"] == "Basic " + b64encode(f"user:{KEY}".encode()).decode()
    plain = start(replace(plan("api.test"), keys=KEYS), serve())
    plain.get("http://api.test/", headers={"X-Key": PLACEHOLDER})
    plain.get("http://api.test:443/", headers={"X-Key": PLACEHOLDER})
    assert [headers["X-Key"] for _, headers, _ in plain.server.seen] == [PLACEHOLDER] * 2


def test_a_key_is_put_in_no_field_that_a_server_may_store_or_echo(site):
    rig = site(keys=KEYS)
    rig.ask(f"/?name={PLACEHOLDER}", dict.fromkeys(("Origin", "X-Amz-Meta-A", "X-Request-Id"), PLACEHOLDER))
    path, headers, _ = rig.server.seen[0]
    assert path == f"/?name={PLACEHOLDER}" and KEY not in str(headers)


def test_a_later_layer_cannot_lift_the_limit_on_a_gateways_upstream(serve, start):
    layers = parse_rules(HostEntry("api.test", ("GET",))), parse_rules("other.test")
    rig = start(replace(plan(upstream="http://api.test"), allow=layers, narrowed_by=("later.yaml",)), serve())
    assert rig.get("http://api.test/", method="POST", body=b"x").status == 403


def test_a_host_for_reading_takes_no_body(site):
    assert site(HostEntry("api.test", ("GET",))).ask(body=b"_method=DELETE").status == 403


def test_a_websocket_is_read_message_by_message(site):
    rig = site(answer=switch(echo), keys=KEYS)
    with rig.open() as sock:
        sock.sendall(UPGRADE + b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n")
        assert b"101" in read_until(sock, b"\r\n\r\n") and not rig.server.seen[0][1]["Sec-WebSocket-Extensions"]
        sock.sendall(frame(b"hello") + frame(KEY.encode(), key=b""))
        assert read_until(sock, b"*" * len(KEY)) == frame(b"hello") + frame(b"*" * len(KEY), key=b"")
        sock.sendall(frame(KNOWN[:9], 0x01) + frame(KNOWN[9:], 0x80))
        assert read_all(sock) == b""
    assert "it holds a known value" in rig.told()


def test_a_host_with_limits_opens_no_websocket(site):
    with site(HostEntry("api.test", ("GET",)), answer=switch(echo)).open() as sock:
        sock.sendall(UPGRADE + b"\r\n")
        assert read_until(sock, b"plain").startswith(b"HTTP/1.1 200")


def test_a_models_websocket_is_declined_so_that_the_agent_falls_back(site):
    rig = site(answer=switch(echo), keys=(replace(KEYS[0], is_model=True),))
    with rig.open() as sock:
        sock.sendall(UPGRADE + b"\r\n")
        assert read_all(sock).startswith(b"HTTP/1.1 426")
    assert not rig.server.seen and not rig.findings


def test_an_early_reply_is_relayed_while_the_server_reads_no_more(serve, start):
    def refuse(sock):
        read_until(sock, b"\r\n\r\n")
        sock.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
        time.sleep(8)

    server = serve(raw=refuse)
    answer = start(plan(upstream=f"http://{server.at}"), server).get("/", GATEWAY, method="POST", body=bytes(30 << 20))
    assert (answer.status, answer.read()) == (413, b"no")


@pytest.mark.parametrize(
    ("location", "seen"),
    [
        ("http://api.test/v1/a?b#c", f"http://127.0.0.1:{GATEWAY}/a?b#c"),
        ("//API.test:80/v1", f"http://127.0.0.1:{GATEWAY}/"),
        ("/v1/a", f"http://127.0.0.1:{GATEWAY}/a"),
        *((same, same) for same in ("a", "http://api.test/v10", "http://api.test.b.test/v1/a", "https://api.test/v1")),
    ],
)
def test_a_gateway_rewrites_a_redirect_to_its_upstream(serve, start, location, seen):
    server = serve(lambda handler: reply(handler, b"", ("Location", location), status=307))
    assert start(plan(upstream="http://api.test/v1"), server).get("/", GATEWAY).headers["Location"] == seen


def test_an_authority_is_renewed_well_before_it_ends_and_removed_after(tmp_path, monkeypatch):
    now, first = time.time(), current_authority(str(tmp_path))
    assert current_authority(str(tmp_path)) == first and os.stat(f"{first}/key.pem").st_mode & 0o077 == 0
    monkeypatch.setattr(time, "time", lambda: now + 340 * 86400)
    assert current_authority(str(tmp_path)) != first and os.path.isdir(first)
    monkeypatch.setattr(time, "time", lambda: now + 700 * 86400)
    assert current_authority(str(tmp_path)) and not os.path.isdir(first)
