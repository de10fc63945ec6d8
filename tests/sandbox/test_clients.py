"""Real clients inside reach a server on the host's loopback, which only the proxy can take them to."""

import http.server
import json
import os
import shutil
import ssl
import subprocess
import threading

import pytest

from tests.support.box import SECRET, WIDE
from tests.support.servers import serve

HOST = "registry.localhost"  # Go sends no loopback address to a proxy
CARGO_PROJECT = (
    "[package]\nname='a'\nversion='0.1.0'\n[lib]\npath='a.rs'\n[dependencies]\nwanted={version='1',registry='a'}"
)
CLIENTS = {
    "node": "node -e 'fetch(process.env.URL + \"/wanted\")'",
    "npm": "npm view --fetch-retries 0 --registry $URL wanted",
    "pip": "pip download --retries 0 --disable-pip-version-check -i $URL wanted",
    "uv": "echo wanted | uv pip compile --python /usr/bin/python3 --index-url $URL -",
    "go": "GOPROXY=$URL GONOSUMDB=* go mod download example.test/wanted@v1.0.0",
    "cargo": f'echo "{CARGO_PROJECT}" > Cargo.toml; CARGO_REGISTRIES_A_INDEX=sparse+$URL/wanted/ cargo fetch',
    "git": "git ls-remote $URL/wanted",
    "curl": "curl $URL/wanted",
}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authority")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    script = f"""{new} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {new} -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=DNS:{HOST} -addext basicConstraints=CA:FALSE
        cat ca.key >> ca.pem"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def server(authority):
    """Its port, and the paths that were asked for over TLS."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority / "server.pem", authority / "server.key")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.socket = context.wrap_socket(httpd.socket, server_side=True)
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd.server_port, asked
        httpd.shutdown()


def policy(port):
    return f"{WIDE}network: {{allow: ['{HOST}:{port}']}}\nenv: {{set: {{URL: 'https://{HOST}:{port}'}}}}\n"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_goes_through_the_proxy_and_trusts_the_users_authority(box, server, authority, client):
    if client == "cargo" and shutil.which("rustc"):
        box.env["PATH"] += f":{subprocess.check_output(['rustc', '--print', 'sysroot'], text=True).strip()}/bin"
    if not shutil.which(client, path=box.env["PATH"]):
        pytest.skip(f"{client} is not installed system-wide")
    port, asked = server
    result = box.run(
        f"cd /tmp; unset NO_PROXY no_proxy; {CLIENTS[client]}",
        policy(port),
        env={"SSL_CERT_FILE": str(authority / "ca.pem")},
    )
    assert any("wanted" in path for path in asked), result.err


@pytest.mark.skipif(not os.path.exists("/usr/bin/node"), reason="Node is not installed")
def test_fetch_still_checks_certificates_and_reaches_the_sandboxs_own_servers(box, server):
    port, asked = server
    script = """
        const own = require("http").createServer((_, reply) => reply.end("own")).listen(0, "127.0.0.1", async () => {
            console.log(await (await fetch(`http://127.0.0.1:${own.address().port}`)).text());
            console.log(await fetch(process.env.URL).catch((error) => error.cause.code));
            process.exit();
        })"""
    proxied = ["env", "NO_PROXY=127.0.0.1", "no_proxy=127.0.0.1"]  # Node takes HOST for a subdomain of localhost
    assert box.lands([*proxied, "node", "-e", script], policy(port)).out == "own\nUNABLE_TO_VERIFY_LEAF_SIGNATURE\n"
    assert not asked


def test_a_bundle_gives_up_only_its_certificates(box, authority):
    out = box.lands('cat "$GIT_SSL_CAINFO"', env={"NODE_EXTRA_CA_CERTS": str(authority / "ca.pem")}).out
    assert (authority / "ca.pem").read_text().partition("-----END")[0] in out and "PRIVATE" not in out


def test_an_ssh_remote_gets_a_hint(box):
    result = box.run("git ls-remote ssh://git@127.0.0.1:2222/a.git")
    assert result.code == 128 and "sandboxrun allow credential github" in result.err


def test_an_allowed_loopback_port_is_reached_directly_and_is_still_guarded(each):
    with serve() as server:
        script = f"curl -s localhost:{server.port}; curl -sw '%{{http_code}}' -o /dev/null -d {SECRET} {server.url}"
        result = each.run(script, f"network: {{allow: ['127.0.0.1:{server.port}']}}\n")
    assert result.out == "pong403" and len(server.seen) == 1


def test_npm_fails_and_does_not_hang_where_only_other_hosts_are_allowed(box):
    box.write({"package.json": json.dumps({"dependencies": {f"p{number}": "1" for number in range(40)}})})
    with serve() as server:
        policy = f"network: {{allow: ['127.0.0.1:{server.port}']}}\n"
        result = box.run(
            "npm install --registry https://registry.example.test", policy, env={"PATH": os.environ["PATH"]}
        )
    assert "403" in result.err and result.report["command"]["exit_code"] == 1
