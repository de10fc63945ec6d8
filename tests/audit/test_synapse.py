"""The Matrix sink against a real homeserver, which listens on loopback and talks to nobody."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from urllib.parse import quote

import pytest

from tests.support.box import NARROW

pytestmark = pytest.mark.slow


def call(url, body=None, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


@pytest.fixture
def homeserver(tmp_path, tool):
    folder = tmp_path / "synapse"
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}
    settings = {
        "server_name": "example.test",
        "listeners": [listener],
        "database": {"name": "sqlite3", "args": {"database": ":memory:"}},
        "signing_key": "ed25519 a_test " + "A" * 43,
        "macaroon_secret_key": "invented",
        "report_stats": False,
        "trusted_key_servers": [],
        "federation_domain_whitelist": [],
        "send_federation": False,
        "enable_registration": True,
        "enable_registration_without_verification": True,
    }
    (folder / "server.yaml").write_text(json.dumps(settings))
    argv, url = [f"{tool('synapse_homeserver')}/synapse_homeserver", "-c", "server.yaml"], f"http://127.0.0.1:{port}"
    with subprocess.Popen(argv, cwd=folder, env={"HOME": str(folder)}) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                with suppress(OSError):
                    call(f"{url}/_matrix/client/versions")
                    break
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def test_a_room_gets_each_record_once_in_order_with_the_head(box, homeserver):
    api = f"{homeserver}/_matrix/client/v3"
    account = {"username": "audit", "password": "invented", "auth": {"type": "m.login.dummy"}}
    token = call(f"{api}/register", account)["access_token"]
    room = call(f"{api}/createRoom", {"room_alias_name": "audit"}, token)["room_id"]
    matrix = {"homeserver": homeserver, "room": "#audit:example.test", "token_env": "MATRIX_TOKEN"}
    policy = NARROW + f"audit: {json.dumps({'sinks': [{'matrix': matrix}]})}\n"

    box.lands("echo x > 'bots/<b>@room'", policy, env={"MATRIX_TOKEN": "wrong"})
    assert "401 M_UNKNOWN_TOKEN" in box.cli("audit", "flush", env={"MATRIX_TOKEN": "wrong"}).out
    box.env["MATRIX_TOKEN"] = token
    box.stays_out("echo x > README.md", policy)
    assert box.cli("audit", "flush").code == 0
    next(box.state.glob("sinks/*/progress.json")).unlink()  # as if we had crashed before noting the deliveries
    assert box.cli("audit", "flush", "--json").json[0]["sent"] == 2

    events = call(f"{api}/rooms/{quote(room)}/messages?dir=f&limit=100", token=token)["chunk"]
    messages = [event["content"] for event in events if event["type"] == "m.room.message"]
    heads = [message["body"].rpartition("head: ")[2] for message in messages]
    assert heads == [record["hash"] for record in box.audit()]
    assert "bots/<b>(at)room" in messages[0]["body"] and "formatted_body" not in messages[0]
    assert box.cli("audit", "verify", "--head", heads[-1]).code == 0
