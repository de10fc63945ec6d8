import random
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from sandboxrun.network import connections, egress, traffic_log
from sandboxrun.network.destinations import denied
from sandboxrun.policy.hosts import Destination
from tests.network.rig import GATEWAY, PROXY, Rig, plan, read_all


def test_close_cuts_every_state_and_leaves_nothing_behind():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
        silent.settimeout(5)
        rig = Rig(plan("a.test", upstream="https://api.test", forwards=(7,)), Destination(*silent.getsockname()))
        rig.connect()
        rig.tunnel("a.test:443")
        rig.connect(7)
        rig.connect().sendall(b"GET http://a.test/ HTTP/1.1\r\nHost: x\r\n\r\n")
        rig.connect(GATEWAY).sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        accepted = [silent.accept()[0] for _ in range(4)]
        rig.egress.close()
        assert set(threading.enumerate()) <= threads and not rig.findings
        # A request whose upstream is cut first may still be answered.
        assert {read_all(sock) for sock in rig.sockets} <= {b"", connections.bare_reply(502)}
        for sock in (*rig.sockets, *accepted):
            sock.close()
        assert psutil.Process().num_fds() <= descriptors


def test_nothing_is_served_after_close_or_on_an_unknown_port(start):
    rig = start(plan("a.test"))
    assert read_all(rig.connect(PROXY + 100)) == b""
    rig.close()
    assert read_all(rig.connect()) == b""


def test_connections_are_bounded_and_the_open_ones_go_on(serve, start, monkeypatch):
    monkeypatch.setattr(egress, "MAX_CONNECTIONS", 1)
    rig = start(plan("a.test"), serve())
    first = rig.connect()
    assert read_all(rig.connect()) == connections.bare_reply(503) and "too many" in rig.told()
    assert rig.get("http://a.test/", sock=first).read() == b"pong"


def test_a_flood_of_denials_is_bounded_and_hides_no_allowed_host():
    findings = []
    book = traffic_log.TrafficLog(findings.append)
    for number in range(2 * traffic_log.MAX_CONTACTS):
        book.refuse(denied(Destination(f"h{number}.test", 443), "no"))
    book.count(Destination("a.test", 443), requests=1)
    assert len(findings) == traffic_log.MAX_FINDINGS + 2 and "report lists the first" in findings[-1].message
    assert len(book.contacts()) == traffic_log.MAX_CONTACTS + 1 and book.contacts()[0].host == "a.test"


def test_scrambled_requests_reach_only_what_is_allowed(serve, start):
    rig, dice = start(plan("a.test", upstream="http://api.test/v1"), serve()), random.Random(0)
    methods = ["GET", "GET", "HEAD", "POST", "CONNECT"]
    targets = ["/", "*", "http://a.test", "http://a.test/", "http://b.test/", "a.test:80", f"127.0.0.1:{GATEWAY}"]
    headers = [
        *("Content-Length: 5", "Transfer-Encoding: chunked", "Expect: 100-continue", "Upgrade: x", " folded"),
        *("Connection: close, host, transfer-encoding", "Authorization: Basic \xff=", "Host: \xff", "X: \x01"),
    ]

    def request():
        line = f"{dice.choice(methods)} {dice.choice(targets)} HTTP/{dice.choice(['1.1', '1.1', '1.0', '2.0'])}"
        head = [line, *dice.sample(headers, dice.randrange(3)), *dice.choice([[], *[["Host: a.test"]] * 4])]
        return "\r\n".join([*head, "", dice.choice(["", "0\r\n\r\n"])]).encode("latin-1")

    for _ in range(400):
        assert rig.send(request() + request(), dice.choice([PROXY, GATEWAY]))[:9] in (b"HTTP/1.1 ", b"")
    assert set(rig.resolved) == {"a.test", "api.test"} and "internal" not in rig.told()


def test_imports_stay_light():
    script = """
import sys
before = set(sys.modules)
import sandboxrun.network.plan
assert not {"h11", "ipaddress", "socket"} & (set(sys.modules) - before)
import sandboxrun.network.egress
assert "ssl" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=False).returncode == 0
