import pytest

from tests.support.box import WIDE
from tests.support.servers import serve


def test_a_refusal_names_the_path_the_rule_the_line_and_the_next_step(box):
    result = box.stays_out("echo x > README.md; echo x > bots/a")
    assert result.report["changes"][0] == {"path": "README.md", "op": "modify", "kind": "file"}
    for part in ("refused", "README.md", "write.allow", "policy.yaml:2", "bots/a", f"diff {result.report['run']}"):
        assert part in result.err


def test_control_characters_never_reach_the_terminal(box):
    result = box.stays_out("echo x > \"$(printf 'bots/\\033[2Ja\\nb')\"")
    assert "\x1b" not in result.err and "bots/\\x1b[2Ja\\nb" in result.err


def test_every_run_leaves_one_audit_record(box):
    box.lands("echo x > bots/a")
    box.lands("true", flags=["--quiet"])
    box.stays_out("echo x > README.md; exit 3")
    box.stays_out("echo x > bots/b; exit 3", code=3)
    box.stays_out("echo x > bots/b", code=121, flags=["--review"])
    box.stays_out("true", "wrte: {}\n", 125)
    assert [r["outcome"] for r in box.audit()] == ["promoted", "unchanged", "refused", "failed", "held", "error"]


def test_no_record_no_promotion(box):
    (box.state / "audit.jsonl").mkdir(parents=True)
    assert "audit" in box.stays_out("echo x > bots/a", code=125).err


@pytest.mark.parametrize(
    "flags",
    [["--repo", "/"], ["--repo", "../home"], ["--repo", "nowhere"], ["--polcy", "x"], ["--allow-host", "a.test"]],
)
def test_bad_usage_is_an_error_with_a_report(box, flags):
    result = box.stays_out("echo ran", code=125, flags=flags)
    assert result.out == "" and result.report["outcome"] == "error" and "hint:" in result.err


def test_a_state_folder_inside_the_repository_is_refused(box):
    box.stays_out("true", code=125, env={"SANDBOXRUN_STATE_DIR": "state"})


def test_a_run_cannot_forge_its_own_report(box):
    box.lands("ln -s README.md report.json", WIDE, flags=["--report", "report.json"])
    assert box.read("README.md") == "readme\n" and '"promoted"' in box.read("report.json")


def test_a_denied_host_is_shown_with_the_command_that_allows_it(box):
    with serve() as server:
        fetch = f"curl -sf --noproxy '' -x $HTTP_PROXY {server.url} || echo denied"
        denied = box.lands(fetch, None)
        allowed = box.lands(fetch, None, flags=["--allow-host", f"127.0.0.1:{server.port}"])
    assert denied.out == "denied\n" and f"sandboxrun allow host 127.0.0.1:{server.port}" in denied.err
    assert allowed.out == "pong" and len(server.seen) == 1
    assert [result.report["network"][0]["allowed"] for result in (denied, allowed)] == [False, True]
