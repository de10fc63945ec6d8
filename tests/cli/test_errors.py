"""Runs that go wrong before, or around, the command."""

import os
import signal
import sys

import pytest

from tests.support.box import NARROW, ROOT

VALUE = "invented-91c7e04b5d2a8f36"


@pytest.mark.parametrize(
    ("program", "policy"), [("true", NARROW + "users: {allow: []}\n"), ("nowhere", NARROW), ("true", "bad: 1\n")]
)
def test_a_run_that_never_started_records_no_secret(box, program, policy):
    box.write({"deep/er/.env": f"TOKEN={VALUE}\n"})
    result = box.run([program, VALUE], policy, ["--label", f"a={VALUE}", "--task", VALUE, "--user", VALUE])
    assert result.code in (123, 125, 127) and VALUE not in f"{result}{box.audit()}"


def test_the_checkouts_launcher_prints_no_warning_when_its_path_leads_upwards(box):
    box.launcher = [os.path.relpath(ROOT / "bin/sandboxrun", box.repo)]
    box.env["PATH"] += f":{os.path.dirname(os.path.realpath(sys.executable))}"
    result = box.cli("--version")
    assert result.out.startswith("sandboxrun ") and "Warning" not in result.err


def test_bad_usage_reports_no_secret(box):
    result = box.run(["echo", VALUE], flags=["--bad"], env={"SOME_API_KEY": VALUE})
    assert result.report["outcome"] == "error" and VALUE not in str(result)


def test_a_missing_separator_is_named(box):
    assert "`--` is missing before sh" in box.cli("--review", "sh", "-c", "true").err


def test_a_signal_before_the_command_is_reported(box):
    os.mkfifo(pipe := box.root / "slow.env")
    process = box.start(box.arguments("echo x > bots/a", flags=["--env-file", str(pipe)]))
    with open(pipe, "w"):
        process.send_signal(signal.SIGTERM)
        result = box.finish(process)
    assert (result.code, result.report["outcome"], result.report["run"]) == (143, "failed", None)


def test_a_signal_ends_the_ladder(box):
    script = "echo x > README.md; trap 'exit 1' TERM"
    process = box.start(
        box.arguments(f"{script}; echo ready >&2; sleep 60 & wait", NARROW + "recovery: {reprompt: 1}\n")
    )
    while process.stderr.readline() not in ("ready\n", ""):
        pass
    process.terminate()
    assert box.finish(process).code == 120 and len(box.audit()) == 1


def test_a_deleted_current_folder_is_named_and_reported(box):
    box.launcher = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh", *box.launcher]
    assert "current folder has been deleted" in box.run("true").report["error"]["message"]


def test_diff_takes_a_closed_stdout(box):
    box.lands("echo x > bots/a")
    box.launcher = ["sh", "-c", 'exec "$@" >&-', "sh", *box.launcher]
    assert box.cli("diff").code == 0


def test_the_summary_leaves_out_caches_and_names_a_common_file_once(box):
    box.write({".git/info/exclude": ".cache\n"})
    script = "for d in . bots src; do mkdir $d/__pycache__ $d/.cache; echo | tee $d/.cache/a $d/b.log; done"
    result = box.lands(f"{script}; echo > a.log")
    assert "left behind: a.log, b.log in 3 folders\n" in result.err and "src/__pycache__" in result.report["discarded"]


def test_a_bundle_that_cannot_be_written_is_named(box):
    box.lands("echo x > bots/a")
    assert "give -o another path" in box.cli("export", "last", "-o", "none/x").err


def test_lockdown_and_unlock_speak_json(box):
    box.stays_out("echo x > .env", flags=["--task", "t"])
    assert box.cli("unlock", "t", "--json").json == {"unlocked": "t"}
    assert box.cli("lockdown", "on", "--json").json == {"lockdown": "on"}
