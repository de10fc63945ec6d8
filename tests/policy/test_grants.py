"""`sandboxrun allow` and its options, and following each hint to see that it lifts the block."""

import re
import shlex

import pytest

from tests.support.box import SECRET, WIDE
from tests.support.servers import serve

CURL = "curl -s -o /dev/null -w '%{http_code}' --noproxy '' -x $HTTP_PROXY"


def follow(box, result, **options):
    """Run each command that the messages offer, as a shell would split it."""
    commands = re.findall(r"to allow it: sandboxrun (.*?)(?: \(|$)", result.err, re.MULTILINE)
    assert commands, result.err
    for command in commands:
        assert box.cli(*shlex.split(command), **options).code == 0


@pytest.fixture
def server():
    with serve() as started:
        yield started


@pytest.fixture
def sdk(box):
    box.write({"my sdk/a": "tool\n", "my sdk/bin/tool": "#!/bin/sh\necho ran\n"}, box.home)
    (box.home / "my sdk/bin/tool").chmod(0o755)
    return box.home / "my sdk"


def test_a_grant_holds_for_its_repository_and_the_default_policy(box, sdk):
    script = f"cat '{sdk}/a' || true"
    assert box.cli("allow", "mount", "~/my sdk").code == 0
    assert box.cli("allow", "--list").out == f"mount {sdk}\n"
    assert box.run(script, None).out == "tool\n" and box.run(script, WIDE).out == ""
    box.sh("git clone -q . ../clone")
    assert box.run(script, None, cwd=box.root / "clone").out == ""
    assert box.cli("allow", "--remove", "mount", str(sdk)).code == 0 and box.run(script, None).out == ""
    records = [(record["event"], record["grants"]) for record in box.audit()]
    assert records[:2] == [("allow", [f"mount {sdk}"]), ("run", [f"mount {sdk}"])]
    assert ("disallow", [f"mount {sdk}"]) in records


def test_a_grant_follows_a_move_but_not_the_path(box):
    assert box.cli("allow", "env", "MODE=dev").code == 0
    moved = box.repo.rename(box.root / "moved")
    box.sh(f"git clone -q . {box.repo}", cwd=moved)
    assert (box.run("echo $MODE", None, cwd=moved).out, box.run("echo $MODE", None).out) == ("dev\n", "\n")


def test_options_grant_for_one_run_and_never_widen_a_named_policy(box, sdk):
    flags = ["--env", "MODE", "--env", "PASSWORD=a=b", "--reveal", "../.env", "--mount", str(sdk)]
    result = box.run(f"echo $MODE $PASSWORD; cat ../.env '{sdk}/a'", None, flags, {"MODE": "dev"}, box.repo / "src")
    assert result.out == f"dev a=b\nTOKEN={SECRET}\ntool\n" and "a=b" not in str(box.audit())
    assert "--mount cannot widen" in box.stays_out("true", WIDE, 125, flags=flags).err


def test_apply_under_another_policy_drops_the_grants(box):
    assert box.run("echo a > id_rsa", None, ["--reveal", "id_rsa", "--review"]).code == 121
    assert box.cli("apply", "last", "--policy", str(box.policy(WIDE))).code == 120


def test_a_users_own_default_that_extends_another_is_widened_too(box):
    text = "version: 1\nextends: coder\nenv: {pass: [OTHER]}\n"
    box.write({".config/sandboxrun/policies/default.yaml": text}, box.home)
    assert box.run("echo $MODE", None, ["--env", "MODE"], {"MODE": "dev"}).out == "dev\n"


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("mount", "~", "home folder"),
        ("mount", "/", "home folder"),
        ("mount", "~/.config", "configuration"),
        ("mount", "~/link", "home folder"),
        ("mount", "src", "in the repository"),
        ("mount", "~/absent", "does not exist"),
        ("mount", "", "empty"),
        ("host", "https://example.com/x", "only its host"),
        ("reveal", "../other", "outside the repository"),
        ("reveal", "*.pem", "exact paths"),
        ("env", "A B=1", "letters, digits"),
    ],
)
def test_what_cannot_be_granted_is_explained(box, kind, value, cause):
    (box.home / ".config").mkdir(exist_ok=True)
    (box.home / "link").symlink_to(box.home)
    result = box.cli("allow", kind, value)
    assert result.code == 125 and cause in result.err and "Nothing is allowed" in box.cli("allow", "--list").out


def test_the_hint_for_a_host_works_while_the_run_goes_on(box, server):
    fetch = f"{CURL} http://localhost:{server.port}/"
    denied = box.run(fetch, None)
    assert denied.out == "403" and denied.err.count("sandboxrun allow host") == 1
    run = box.paused(f"test $({fetch}) = 403", fetch, None)
    follow(box, denied)
    assert box.finish(run, "go\n").out == "200"


def test_the_hint_names_a_repository_file_that_narrows(box):
    box.write({".sandboxrun.yaml": "version: 1\nnetwork: {allow: []}\n"})
    assert "(and add it to network.allow in .sandboxrun.yaml)" in box.run(f"{CURL} http://a.test/", None).err


def test_the_hints_for_lines_that_cannot_grant_work(box, sdk):
    lines = 'version: 1\nreveal: [.env]\nmounts: [~/my sdk]\nenv: {pass: [A], set: {B: "it\'s"}}\n'
    box.write({".sandboxrun.yaml": lines})
    script, options = f"cat ../.env '{sdk}/a'; echo $A $B", {"env": {"A": "1"}, "cwd": box.repo / "src"}
    assert "sandboxrun allow reveal .env" in box.cli("check", ".sandboxrun.yaml").out
    follow(box, box.run(script, None, **options), cwd=box.repo / "src")
    result = box.run(script, None, **options)
    assert result.out == f"TOKEN={SECRET}\ntool\n1 it's\n" and "no effect" not in result.err


def test_the_hints_of_explain_work(box):
    questions = ["explain", ".env", "MODE", "https://a.test/x", "localhost:80"]
    result = box.cli(*questions)
    result.err = result.out
    follow(box, result)
    assert "to allow it" not in box.cli(*questions).out and len(box.cli("allow", "--list").out.splitlines()) == 4


def test_a_finding_is_printed_once(box):
    result = box.stays_out("echo x >> README.md; sleep 0.6")
    assert result.err.count("not in write.allow") == 1 and "as shown above: README.md" in result.err


def test_a_credentials_command_loads_no_code_from_the_repository(box):
    box.write({"gh": "#!/usr/bin/env python3\nimport colorsys\nprint('invented-4c1f09ab77e2')\n"}, box.home / "bin")
    (box.home / "bin/gh").chmod(0o755)
    box.write({"colorsys.py": f"open('{box.root}/ran', 'w')\n"})
    assert box.cli("allow", "credential", "github").code == 0
    box.lands("true", None, env={"PATH": f"{box.home}/bin:{box.env['PATH']}", "PYTHONPATH": str(box.repo)})
    assert not (box.root / "ran").exists()
