"""Real clients, through the proxy and its inspection, against a TLS server on loopback."""

import hashlib
import ssl
import subprocess
from base64 import b64encode
from urllib.parse import unquote

import pytest

from sandboxrun.linux import landlock
from tests.conftest import skip_unless_ci
from tests.network import registries
from tests.network.rig import Handler, reply

TOKEN = "invented-5e1c90b7a3d2f846"
NAME = "registry.test"
RESOLVER = f"""
import socket
def resolve(host, *rest, real=socket.getaddrinfo, **options):
    if host not in ({NAME!r}, {NAME.encode()!r}, "127.0.0.1"):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")
    return real("127.0.0.1", *rest, **options)
socket.getaddrinfo = resolve
"""
NPM = "npm --no-audit --no-fund --no-update-notifier --registry $URL"
PYTHON = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end='')"
FILES = {
    "package.json": '{"name": "app", "version": "1.0.0"}',
    "Cargo.toml": '[package]\nname = "app"\nedition = "2021"\n[dependencies]\ntiny = {version = "1", registry = "a"}\n',
    "src/lib.rs": "",
    "Get.java": """class Get { public static void main(String[] to) throws Exception {
        var uri = java.net.URI.create(to[0]);
        uri.toURL().openStream().close();
        var request = java.net.http.HttpRequest.newBuilder(uri).build();
        var text = java.net.http.HttpResponse.BodyHandlers.ofString();
        System.out.print(java.net.http.HttpClient.newHttpClient().send(request, text).body());
    }}""",
}
# Each script ends by printing a word that came from the server.
CLIENTS = {
    "pip": (
        "python3.15",
        "python3.15 -m pip install --disable-pip-version-check -i $URL/simple -t ~/lib tiny >&2; python3 ~/lib/tiny.py",
    ),
    "uv": ("uv", "uv pip install --no-python-downloads -i $URL/simple --target ~/lib tiny; python3 ~/lib/tiny.py"),
    "python": ("python3.15", f'python3.15 -c "{PYTHON}" $URL/word'),
    "npm": ("mvn", f"{NPM} install @our/tiny >&2; node -e 'require(\"@our/tiny\")'"),
    "yarn": (
        "playwright-core",
        "export YARN_NPM_REGISTRY_SERVER=$URL YARN_ENABLE_TELEMETRY=0; yarn add @our/tiny >&2;"
        " yarn node -e 'require(\"@our/tiny\")'",
    ),
    "go": (
        "go",
        "GOPROXY=$URL GOSUMDB=off GOTOOLCHAIN=local go mod download example.test/tiny@v1.0.0;"
        " cat $(go env GOMODCACHE)/example.test/tiny@v1.0.0/word",
    ),
    "cargo": ("cargo", "CARGO_REGISTRIES_A_INDEX=sparse+$URL/ cargo fetch; cat ~/.cargo/registry/src/*/tiny-*/word"),
    "fetch": ("mvn", "node -e 'fetch(process.argv[1]).then(r => r.text()).then(t => console.log(t.trim()))' $URL/word"),
    "https": ("mvn", "node -e 'https.get(process.argv[1], r => r.pipe(process.stdout))' $URL/word"),
    "java": ("mvn", "java Get.java $URL/word"),
    "newer-java": ("gradle", "java Get.java $URL/word"),
}


@pytest.fixture(params=["bwrap", "landlock"])
def box(request, make_box):
    if request.param == "landlock" and (problem := landlock.diagnose()):
        skip_unless_ci(problem.message)
    return make_box("--isolation", request.param)


@pytest.fixture
def site(box, serve, monkeypatch):
    """A server for every kind of client, under a name that only sandboxrun's own process can resolve."""
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout key.pem -out cert.pem"
    box.sh(f"{make} -subj /CN={NAME} -addext subjectAltName=DNS:{NAME} 2>&1", box.root)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(box.root / "cert.pem", box.root / "key.pem")
    box.env["SSL_CERT_FILE"] = str(box.root / "cert.pem")
    box.launch_after(RESOLVER)
    for method in ("HEAD", "PUT"):
        monkeypatch.setattr(Handler, f"do_{method}", Handler.do_GET, raising=False)
    site = serve(answer, tls=context)
    site.host, site.box, site.login = f"{NAME}:{site.port}", box, None
    site.url = f"https://{site.host}"
    site.files = {"/word": b"pong\n"} | registries.pypi() | registries.go()
    site.files |= registries.npm(site.url) | registries.crates(site.url)
    return site


def answer(handler):
    site, path = handler.server, unquote(handler.path)
    if site.login and handler.headers["Authorization"] != site.login:
        reply(handler, b"", ("WWW-Authenticate", 'Basic realm="ours"'), status=401)
    elif handler.headers["Upgrade"]:
        echo_one_message(handler)
    elif path.startswith("/remote.git/"):
        answer_as_git(handler)
    elif path in site.files:
        kind = "text/html" if path.endswith("/") else "application/octet-stream"
        reply(handler, b"" if handler.command == "HEAD" else site.files[path], ("Content-Type", kind))
    else:
        reply(handler, b"", status=404)


def echo_one_message(handler):
    proof = hashlib.sha1(f"{handler.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
    head = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n"
    handler.wfile.write(head % b64encode(proof.digest()))
    _, length, *key = handler.rfile.read(6)
    message = bytes(byte ^ key[at % 4] for at, byte in enumerate(handler.rfile.read(length & 127)))
    handler.wfile.write(bytes([0x81, len(message)]) + message)
    handler.close_connection = True


def answer_as_git(handler):
    box, (path, _, query) = handler.server.box, handler.path.partition("?")
    env = {"GIT_PROJECT_ROOT": str(box.root), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "dev", "PATH_INFO": path}
    env |= {"REQUEST_METHOD": handler.command, "QUERY_STRING": query}
    env["CONTENT_TYPE"] = handler.headers.get("Content-Type", "")
    output = subprocess.check_output(["git", "http-backend"], input=handler.server.seen[-1][2], env=box.env | env)
    head, _, body = output.partition(b"\r\n\r\n")
    reply(handler, body, *(line.split(": ", 1) for line in head.decode().splitlines()))


def reading(site, methods="GET, HEAD"):
    return f"network: {{allow: [{{host: '{site.host}', methods: [{methods}], paths: ['/**']}}]}}\n"


def credential(site, name="KEY"):
    site.box.env[name] = TOKEN
    return f"credentials: [{{env: {name}, hosts: ['{site.host}']}}]\n"


def run(site, script, policy, tools=None):
    """Run a script, and check that all its traffic was read and went to the site."""
    env = {"PATH": f"{tools}:{site.box.env['PATH']}"} if tools else {}
    result = site.box.run(f"URL={site.url}; {script}", policy + "write: {allow: ['**']}\n", env=env)
    assert [(each["host"], each["mode"]) for each in result.report["network"]] == [(NAME, "inspected")], result.err
    assert TOKEN not in result.out + result.err
    return result


def network_findings(result):
    return [each["message"] for each in result.report["findings"] if "network" in each["rule"]]


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_fetches_with_no_finding(site, tool, client):
    beside, script = CLIENTS[client]  # a program that only the wanted folder of tools has
    site.box.write(FILES)
    result = run(site, script, reading(site), tool(beside))
    assert (result.out, network_findings(result)) == ("pong\n", []), result.err


def test_curl_and_git_fetch(site):
    site.box.sh("git clone -q --bare . ../remote.git")
    script = "curl -sS $URL/word; git clone -q $URL/remote.git ~/clone; cat ~/clone/README.md"
    result = run(site, script, reading(site, "GET, POST"))
    assert (result.out, network_findings(result)) == ("pong\nreadme\n", []), result.err


def test_git_pushes_to_an_ssh_remote_with_a_token_that_it_never_sees(site):
    site.login = "Basic " + b64encode(f"x-access-token:{TOKEN}".encode()).decode()
    site.box.sh(f"git init -q --bare ../remote.git; git remote add origin git@{NAME}:remote.git")
    result = run(site, "env; git config -l; GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git push origin main", credential(site))
    assert site.box.sh("git -C ../remote.git rev-parse main") == site.box.sh("git rev-parse main"), result.err
    assert "Authorization: Basic" in result.err and site.login not in result.err and not network_findings(result)


@pytest.mark.slow
def test_node_talks_over_a_websocket(site, tool):
    code = "s = new WebSocket(process.argv[1]); s.onopen = () => s.send('pong'); s.onmessage = m => console.log(m.data)"
    result = run(site, f'node -e "{code}" wss://{site.host}/', credential(site), tool("mvn"))
    assert (result.out, network_findings(result)) == ("pong\n", []), result.err


@pytest.mark.slow
def test_gh_uses_a_token_that_it_never_sees(site, tool):
    site.login, site.files["/api/v3/user"] = f"token {TOKEN}", b"pong\n"
    script = f"export GH_HOST={site.host} GH_NO_UPDATE_NOTIFIER=1 GH_TELEMETRY=0; gh api user; gh auth token"
    result = run(site, script, credential(site, "GH_ENTERPRISE_TOKEN"), tool("gh"))
    assert result.out.startswith("pong\nsandboxrun-placeholder-") and not network_findings(result), result.err


@pytest.mark.slow
def test_npm_installs_from_a_private_registry_but_cannot_publish(site, tool):
    site.login = f"Bearer {TOKEN}"
    site.box.write(FILES | {".npmrc": f"//{site.host}/:_authToken={TOKEN}\n"})
    result = run(site, f"cat .npmrc >&2; {CLIENTS['npm'][1]}; {NPM} publish >&2", reading(site, "GET"), tool("mvn"))
    assert result.out == "pong\n" and "E403" in result.err, result.err
    assert ["PUT /app is not among" in message for message in network_findings(result)] == [True]
    assert not any(body for _, _, body in site.seen)


@pytest.mark.slow
def test_npm_logs_in_with_a_password_that_it_never_sees(site, tool):
    site.login, password = "Basic " + b64encode(f"dev:{TOKEN}".encode()).decode(), b64encode(TOKEN.encode()).decode()
    site.box.write(FILES | {".npmrc": f'//{site.host}/:username=dev\n//{site.host}/:_password="{password}"\n'})
    result = run(site, f"cat .npmrc >&2; {CLIENTS['npm'][1]}", reading(site, "GET"), tool("mvn"))
    assert result.out == "pong\n" and password not in result.err, result.err


@pytest.mark.slow
def test_java_also_trusts_the_system_and_the_user(site, tool):
    with open(site.box.env["SSL_CERT_FILE"], "a") as file:
        file.write("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    site.box.write(FILES)
    script = 'keytool -list -v -keystore "${SSL_CERT_FILE%.pem}.p12" </dev/null; ' + CLIENTS["java"][1]
    env = {"PATH": f"{tool('mvn')}:{site.box.env['PATH']}"}
    result = site.box.lands(f"URL={site.url}; {script}", f"network: {{allow: ['{site.host}']}}\n", env=env)
    assert result.out.endswith("pong\n") and result.out.count("trustedCertEntry") > 50
    assert result.report["network"][0]["mode"] == "opaque"
