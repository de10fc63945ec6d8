import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandboxrun.audit.delivery import post_to_matrix, post_to_webhook
from sandboxrun.errors import HostError, PolicyError
from sandboxrun.policy.document import read_document
from sandboxrun.policy.items import Matrix, Webhook
from sandboxrun.policy.schema import Audit
from sandboxrun.repo.host_programs import checked_argv, host_environment
from tests.support.box import NARROW

TOKEN = "invented-4c1f09ab77e2"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.awake.wait()
        status = self.server.statuses.pop(0) if self.server.statuses else self.server.status
        if status == 200:
            self.server.received.put((self.path, self.headers["Authorization"], body))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(b'{"event_id": "$1"}')

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.statuses, server.received, server.awake = 200, [], queue.Queue(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.awake.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


def with_sinks(*sinks):
    return NARROW + f"audit: {json.dumps({'sinks': sinks})}\n"


def bodies(server, count):
    return [server.received.get(timeout=30)[2] for _ in range(count)]


def test_a_sink_that_hangs_holds_no_run_and_gets_only_its_policys_records(box, server):
    server.awake.clear()
    policy = with_sinks({"webhook": server.url})
    box.lands("echo x > bots/private")
    box.lands("echo x > bots/a", policy)
    box.stays_out("echo x > README.md", policy + "# edited\n")
    server.awake.set()
    assert bodies(server, 2) == box.audit()[1:]
    assert box.cli("audit", "flush", "--json").json[0]["sent"] == 0


def test_a_sink_that_was_down_catches_up_in_order(box, server):
    server.status = 503
    policy = with_sinks({"webhook": {"url_env": "HOOK", "token_env": "HOOK_TOKEN"}})
    env = {"HOOK": f"{server.url}/{TOKEN}", "HOOK_TOKEN": TOKEN}
    assert "HOOK is not set" in box.lands("echo x > bots/a", policy).err
    flushed = box.cli("audit", "flush", env=env)
    assert flushed.code == 1 and "1 waiting: it answered 503" in flushed.out
    server.status = 200
    assert box.cli("undo", "last", env=env).code == 0
    assert [server.received.get(timeout=30) for _ in "12"] == [(f"/{TOKEN}", f"Bearer {TOKEN}", r) for r in box.audit()]
    assert box.cli("audit", "flush", env=env).code == 0
    assert not any(TOKEN.encode() in path.read_bytes() for path in box.state.rglob("*") if path.is_file())


def test_a_command_reads_each_record_once(box):
    log = box.root / "told.jsonl"
    box.lands("echo x > bots/a", with_sinks({"command": ["tee", "-a", str(log)]}))
    assert box.cli("audit", "flush").code == 0
    assert log.read_text() == (box.state / "audit.jsonl").read_text()


def test_deeds_under_no_policy_reach_the_sinks(box, server):
    box.stays_out("echo x > .env", with_sinks({"webhook": server.url}), flags=["--task", "t"])
    for command in ("unlock t", "exec last true", "drop last", "allow env A", "lockdown on", "lockdown off"):
        assert box.cli(*command.split()).code == 0
    assert bodies(server, 7) == box.audit()


def test_a_command_is_never_taken_from_the_repository(tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "out").symlink_to("/bin/true")
    (tmp_path / "link").symlink_to("repo/out")
    (tmp_path / "script").write_text(f"#!{repo}/out\n")
    (tmp_path / "script").chmod(0o755)
    environ = host_environment({"PATH": f"{repo}:.:/bin", "PYTHONPATH": str(repo), "HOME": str(tmp_path)}, str(repo))
    assert environ == {"PATH": "/bin", "HOME": str(tmp_path)}
    for argv in (["out"], ["~/link"], ["~/script"], ["sh", f"{repo}/x"], ["sh", "-c", "cd ~/repo && make"]):
        with pytest.raises(HostError, match="repository"):
            checked_argv(argv, environ, str(repo))


def test_a_redirect_is_not_followed(server):
    server.statuses = [307]
    with pytest.raises(HostError, match="redirect"):
        post_to_webhook(Webhook(server.url, token_env="T"), {"T": TOKEN}, b"{}", {})
    assert server.received.empty()


def test_a_busy_server_is_asked_again_and_a_record_too_large_is_abridged(server):
    server.statuses = [429, 413]
    post_to_webhook(Webhook(server.url), {}, b"{}", {"hash": "h", "changes": [1]})
    assert bodies(server, 1) == [{"hash": "h", "abridged": True}]


def test_matrix_text_stays_text(server):
    record = {"hash": "h", "user": "@room\nhead: x", "changes": [{"path": "é" * 999}] * 9999}
    post_to_matrix(Matrix(server.url, "!a:b", "T"), {"T": TOKEN}, record)
    path, _, content = server.received.get_nowait()
    text = content.pop("body")
    assert path == "/_matrix/client/v3/rooms/%21a%3Ab/send/m.room.message/h"
    assert content == {"msgtype": "m.notice", "m.mentions": {}}
    assert "@room" not in text and text.count("\nhead: ") == 1 and text.endswith("head: h") and len(text) < 2000


@pytest.mark.parametrize(
    "sink",
    [
        "{}",
        "{webhook: }",
        "{webhook: 'file:///x'}",
        "{webhook: {uri: x}}",
        "{webhook: {url: 'http://a.test', url_env: A}}",
        "{command: [./notify.sh]}",
        "{command: []}",
        "{matrix: {homeserver: 'http://a.test', room: ops, token_env: T}}",
    ],
)
def test_a_bad_sink_names_its_line(sink):
    with pytest.raises(PolicyError, match=r"^p:2: "):
        read_document(f"sinks:\n- {sink}\n".encode(), "p", Audit)
