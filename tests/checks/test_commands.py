"""A check's command, in a real sandbox."""

import re

import pytest

from tests.support.box import ROOT, SECRET, WIDE


def checking(script, more=""):
    return f"{WIDE}checks: [{{name: c, run: [sh, -ec, '{script}']{more}}}]\n"


def test_it_sees_exactly_what_would_land_and_alters_nothing(each):
    script = (
        "test -f new/a; test -L link; test -f bots/old; test ! -e README.md; test ! -e x.log; test ! -e .env;"
        ' test -z "$API_KEY$HTTP_PROXY"; echo noise; echo altered > new/a; rm main.go'
    )
    result = each.lands(
        "mkdir new; echo a > new/a; ln -s new link; rm -r README.md bots/old; touch bots/old x.log",
        checking(script) + "env: {pass: [API_KEY]}\n",
        env={"API_KEY": SECRET},
    )
    assert (result.out, each.read("new/a"), each.has("main.go")) == ("", "a\n", True)
    assert any("check 'c'" in line for line in result.report["checked"])


def test_a_failure_shows_the_end_of_the_output(box):
    result = box.stays_out("touch a", checking("seq 100000; echo broken >&2; exit 3"))
    assert result.report["findings"][0]["message"].endswith("100000\nbroken")


@pytest.mark.parametrize("policy", [checking("sleep 60", ", timeout: 100ms"), WIDE + "checks: [{run: [not-there]}]\n"])
def test_a_command_that_gives_no_answer_fails(box, policy):
    assert box.stays_out("touch a", policy).blamed == {None: "checks"}


def test_the_run_does_not_grade_itself(box):
    box.write({"grade.sh": "test ! -e bad\n"})
    policy = WIDE + "checks: [{run: [sh, grade.sh]}]\n"
    box.stays_out("touch bad; echo true > grade.sh", policy)
    assert box.stays_out("echo true > grade.sh", policy, 121).blamed == {"grade.sh": "checks"}
    assert box.cli("apply", "last").code == 0


def test_deleting_the_condition_dodges_nothing(box):
    box.stays_out("rm README.md", checking("false", ", if_exists: README.md"))
    result = box.lands("touch a", checking("false", ", if_exists: absent"))
    assert any("no absent" in line for line in result.report["not_checked"])


def test_a_required_command(box):
    policy = WIDE + "requires: [{run: [test, -f, ready]}]\n"
    box.stays_out("touch a", policy, 123)
    box.write({"ready": ""})
    box.lands("touch a", policy)


@pytest.mark.slow
def test_go_refuses_a_broken_program(box, tool):
    box.env["PATH"] = f"{tool('go')}:{box.env['PATH']}"
    box.write({"go.mod": "module example.test/x\n\ngo 1.19\n", "main.go": "package main\n\nfunc main() {}\n"})
    policy = WIDE + "checks: [{name: compiles, if_exists: go.mod, run: [go, build, ./...]}]\n"
    assert "undefined: missing" in box.stays_out("echo 'var _ = missing' >> main.go", policy).err
    box.lands("echo 'var _ = 1' >> main.go", policy)
    assert not box.has("x")


def test_the_manuals_registered_server_lands(box):
    page = (ROOT / "docs/checks.md").read_text()
    policy = page.split("```yaml\nversion: 1\n")[3].partition("```")[0]
    box.stays_out("""echo '{"mcpServers": {"other": {"command": "sh"}}}' > .mcp.json""", policy)
    box.lands("""echo '{"mcpServers": {}}' > .mcp.json""", policy)


def test_changes_are_laid_into_folders_of_any_mode(each):
    each.sh("chmod 555 src")
    script = "chmod 755 src; touch src/b; chmod 555 src; mkdir -p ro/in; touch ro/in/a; chmod 555 ro/in ro"
    each.lands(script, checking("test -f src/b; test -f ro/in/a; test $(stat -c %a ro) = 555"))


def test_a_check_gets_the_same_kind_of_sandbox_as_the_command(each):
    policy = "write: {allow: [bots/]}\nchecks: [{run: [python3, -c, \"import os; os.rename('src', 'lib')\"]}]\n"
    held = each.run("echo x > bots/a", policy, flags=["--review", "--verbose"])
    applied = each.cli("apply", "last", "--verbose")
    kinds = re.findall(r"starting \S+ (under .* workspace)", held.err + applied.err)
    assert (held.code, applied.code, len(kinds), len(set(kinds))) == (121, 0, 3, 1), held.err
