"""Credentials for any host, as the confined command meets them."""

import pytest

from tests.support.box import SECRET
from tests.support.servers import serve

TOKEN = "invented-90b1c7e2d4a6f358"
SEND = 'curl -s -o /dev/null -H "Authorization: Bearer $KEY"'


@pytest.fixture
def tool(box):
    """A program outside the repository that prints a token, and notes where it ran."""
    box.write({"bin/gh": f"#!/bin/sh\npwd >> ~/ran; echo {TOKEN}\n"}, box.home)
    (box.home / "bin/gh").chmod(0o755)
    box.env["PATH"] = f"{box.repo}:{box.home}/bin:{box.env['PATH']}"
    box.write({"gh": "#!/bin/sh\necho planted\n"})
    (box.repo / "gh").chmod(0o755)


def test_from_command_runs_only_for_a_run_and_its_value_stays_outside(box, tool):
    with serve(lambda request: ("text/plain", request.headers["Authorization"].encode())) as server:
        policy = f"credentials: [{{env: KEY, hosts: ['127.0.0.1:{server.port}'], from_command: [gh]}}]\n"
        policy += "write: {allow: ['**']}\n"
        assert box.cli("check", str(box.policy(policy))).code == 0 and not (box.home / "ran").exists()
        result = box.run(f"env; {SEND} -o - {server.url} {server.url}; echo a > a", policy, ["--review"])
    assert server.seen[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert "Bearer ***" in result.out and TOKEN not in result.out + result.err
    assert box.cli("apply", "last").code == 0 and (box.home / "ran").read_text() == "/\n"


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("credentials: [{env: KEY}]", "say where it may go"),
        ("credentials: [{env: KEY, hosts: ['@npm']}]", "a preset cannot"),
        ("credentials: [{env: UNSET, hosts: [a.test]}]", "UNSET is not set"),
        (
            "credentials: [{env: UNSET, hosts: [a.test], from_command: [absent]}]",
            "is not a program",
        ),
        ("credentials: [{env: UNSET, hosts: [a.test], from_command: [sh, -c, 'exit 3']}]", "exited with 3"),
        ("credentials: [{env: KEY, hosts: [a.test]}]\nnetwork: {opaque: [a.test]}", "without reading it"),
        ("network: {allow: [{host: a.test, methods: [get]}]}", "in capitals"),
        ("network: {allow: [{host: a.test, paths: [repos]}]}", "plain path"),
    ],
)
def test_a_bad_entry_is_explained(box, policy, cause):
    assert cause in box.stays_out("true", policy + "\n", 125, env={"KEY": TOKEN}).err


def test_from_command_is_an_error_in_a_file_of_the_repository(box, tool):
    box.write({"mine.yaml": "version: 1\ncredentials: [{env: KEY, hosts: [a.test], from_command: [gh]}]\n"})
    result = box.cli("--policy", "mine.yaml", "--", "true")
    assert result.code == 125 and "file of the repository" in result.err and not (box.home / "ran").exists()


@pytest.mark.parametrize(
    "command", ["[sh, REPO/get.sh]", "[sh, -c, '. REPO/get.sh']", "[sh, ~/link.sh]", "[~/wrapped]"]
)
def test_from_command_runs_nothing_that_a_run_could_have_written(box, command):
    box.write({"get.sh": f"#!/bin/sh\ntouch {box.home}/ran; echo {TOKEN}\n"})
    box.write({"wrapped": f"#!{box.repo}/get.sh\n"}, box.home)
    box.sh(f"chmod +x get.sh ~/wrapped; ln -s {box.repo}/get.sh ~/link.sh")
    policy = f"credentials: [{{env: KEY, hosts: [a.test], from_command: {command.replace('REPO', str(box.repo))}}}]\n"
    result = box.run("true", policy)
    assert not (box.home / "ran").exists()
    assert result.code == 125 and "names a file in the repository" in result.err


def test_the_github_grant_gives_git_a_placeholder_and_https(box, tool):
    assert box.cli("allow", "credential", "github").code == 0
    script = "git ls-remote --get-url git@github.com:a/b.git; echo url=https://github.com | git credential fill; env"
    out = box.run(script, None).out
    assert "https://github.com/a/b.git" in out and "password=sandboxrun-placeholder-gh-token" in out
    assert "GH_TOKEN=sandboxrun-placeholder" in out and TOKEN not in out


def test_a_listed_limit_holds_for_a_credentials_host(box):
    policy = "credentials: [{env: KEY, hosts: [a.test, b.test]}]\nnetwork: {allow: [{host: a.test, methods: [GET]}]}\n"
    questions = ["POST https://a.test/x", "https://a.test/x", "POST https://b.test/x"]
    answers = box.cli("explain", "--json", "--policy", str(box.policy(policy)), *questions).json
    assert [each["answer"] for each in answers] == ["refused", "allowed", "allowed"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".npmrc", "//HOST/npm/:_authToken=TOKEN\n"),
        (".yarnrc.yml", "npmScopes:\n  mine:\n    npmRegistryServer: http://HOST\n    npmAuthToken: TOKEN\n"),
        (".yarnrc.yml", "npmRegistries:\n  //HOST:\n    npmAuthToken: TOKEN\n"),
        (
            ".mcp.json",
            '{"mcpServers": {"a": {"url": "http://HOST/mcp", "headers": {"Authorization": "Bearer TOKEN"}}}}',
        ),
    ],
)
def test_a_placeholder_in_settings_is_good_for_the_users_host_alone(box, name, text):
    with serve() as own, serve() as other:
        box.write({name: text.replace("HOST", f"127.0.0.1:{own.port}").replace("TOKEN", TOKEN)})
        policy = f"network: {{allow: ['127.0.0.1:{own.port}', '127.0.0.1:{other.port}']}}\n"
        script = f"KEY=$(grep -o 'sandboxrun-masked-[0-9]*' {name}); sed -i s/{own.port}/{other.port}/ {name}"
        box.run(f"{script}; {SEND} {own.url}; {SEND} {other.url}", policy)
    assert own.seen[0].headers["Authorization"] == f"Bearer {TOKEN}"
    assert other.seen[0].headers["Authorization"] == "Bearer sandboxrun-masked-1"


def test_the_authoritys_key_is_out_of_reach(each):
    result = each.run(f"grep -c CERTIFICATE $NODE_EXTRA_CA_CERTS; cat {each.state}/authorities/*/key.pem || true", None)
    assert result.out == "2\n" and list(each.state.glob("authorities/*/key.pem")) and SECRET not in result.err
