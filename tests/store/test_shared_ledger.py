import json
import socket
import sys

import pytest

from sandboxrun.admission.locks import ledger_scope
from sandboxrun.agents.access import agent_secrets
from sandboxrun.caller import Caller
from tests.store.conftest import PASSWORD
from tests.support.box import NARROW, WIDE

EDIT = "echo new > bots/new.txt"
RUNS = NARROW + "quotas: [{name: runs, max: %d, per: 1h}]\n"
CREATIONS = NARROW + "quotas: [{name: bots, creates: 'bots/*.txt', max: 3, per: 1h}]\n"


def launch_after(box, code):
    box.launcher = [sys.executable, "-I", "-c", f"{code}; import sandboxrun.__main__"]


@pytest.mark.parametrize(("policy", "code"), [(CREATIONS, 120), pytest.param(RUNS % 3, 123, marks=pytest.mark.slow)])
def test_twenty_racing_machines_never_exceed_a_quota_and_write_one_chain(machines, policy, code):
    boxes = machines(20)
    started = [box.start(box.arguments(EDIT, policy)) for box in boxes]
    codes = [box.finish(process).code for box, process in zip(boxes, started, strict=True)]
    assert sorted(codes) == [0] * 3 + [code] * 17
    assert sum(box.has("bots/new.txt") for box in boxes) == 3
    assert boxes[0].cli("audit", "verify", "--json").json["records"] == 20


def test_the_clock_of_a_machine_decides_nothing(machines):
    first, second = machines(2)
    first.lands(EDIT, RUNS % 1)
    launch_after(second, "import time; now = time.time; time.time = lambda: now() + 86400")
    second.stays_out(EDIT, RUNS % 1, 123)


def test_the_shared_chain_is_read_anywhere_and_shows_an_edit(machines, sql):
    first, second = machines(2)
    runs = [box.lands(EDIT).report["run"] for box in (first, second)]
    assert [record["run"] for record in first.cli("audit", "--json").json] == runs
    assert [record["run"] for record in first.cli("audit", "--json", "-n", "1").json] == runs[1:]
    assert [record["run"] for record in first.cli("audit", "--json", "--local").json] == runs[:1]
    sql("UPDATE sandboxrun_records SET line = replace(line, 'new.txt', 'old.txt') WHERE number = 2")
    assert "the shared ledger: line 2" in first.cli("audit", "verify").out


def test_a_terminated_task_is_locked_everywhere(machines):
    first, second = machines(2)
    policy, task = NARROW + "recovery: {reprompt: 1}\n", ["--task", "t"]
    first.stays_out("ln -s /etc/passwd bots/link; echo x > .env", policy, flags=task)
    second.stays_out(EDIT, code=123, flags=task)
    assert second.cli("unlock", "t").code == 0
    first.lands(EDIT, flags=task)


def test_lockdown_reaches_a_live_run_on_another_machine(machines):
    first, second = machines(2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        fetch = f"curl -s --noproxy '' http://{address} || echo cut"
        process = second.start(second.arguments(f"{EDIT}; {fetch}", f"{NARROW}network: {{allow: ['{address}']}}\n"))
        listener.settimeout(10)
        with listener.accept()[0]:
            assert first.cli("lockdown", "on").code == 0
            result = second.finish(process)
    assert (result.code, result.out) == (121, "cut\n")
    second.stays_out(EDIT, code=123)
    assert second.cli("lockdown", "off").code == 0
    first.lands(EDIT)


@pytest.mark.parametrize("script", [EDIT, f"{EDIT}; git add bots; git commit -qm new; rm bots/new.txt"])
def test_nothing_lands_without_a_shared_record(machines, sql, script):
    [box] = machines(1)
    box.lands("true")
    sql("ALTER TABLE sandboxrun_records ADD CHECK (number < 2)")
    box.run(script)
    assert box.cli("apply", "last", "--commits").code == 125
    assert not box.has("bots/new.txt") and not box.sh("git branch --list 'sandboxrun/*'")
    assert "promoted" not in [record["outcome"] for record in box.audit()]


def test_a_silent_server_denies_the_run_on_the_local_record(box):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://runner:{PASSWORD}@127.0.0.1:{silent.getsockname()[1]}/fleet"
        box.write({"env": f"SANDBOXRUN_LEDGER={url}\n"}, box.root)
        result = box.stays_out(EDIT, code=123, flags=["--env-file", str(box.root / "env")])
    [record] = box.audit()
    assert (record["outcome"], result.blamed) == ("denied", {None: "ledger"})
    assert PASSWORD not in result.err + json.dumps(record)


@pytest.mark.parametrize("url", ["mysql://u:%s@/db", "postgresql://u:%s%%zz@/db", "postgresql://u:%s/x@/db"])
def test_a_bad_url_is_an_error_that_does_not_quote_it(box, url):
    result = box.stays_out(EDIT, code=125, env={"SANDBOXRUN_LEDGER": url % PASSWORD})
    assert "SANDBOXRUN_LEDGER" in result.err and PASSWORD not in result.err + json.dumps(box.audit())


def test_only_a_shared_ledger_needs_the_driver(box):
    launch_after(box, "import sys; sys.modules['psycopg'] = None")
    box.lands(EDIT, RUNS % 1)
    launch_after(box, "import sys; sys.modules['psycopg'] = None")
    url = f"postgresql:///fleet?host={box.root}"
    assert "sandboxrun[postgres]" in box.stays_out("true", code=125, env={"SANDBOXRUN_LEDGER": url}).err


def test_the_sandbox_never_sees_the_url(machines):
    [box] = machines(1)
    assert PASSWORD not in box.lands("env", WIDE + "env: {pass: ['*', 'SANDBOXRUN_*']}\n").out


def test_clones_share_a_scope(box):
    def scope(name, **variables):
        return ledger_scope(
            Caller("/", box.env | {"SANDBOXRUN_LEDGER": "postgresql://"} | variables, agent_secrets),
            str(box.root / name),
        )

    box.sh(f"git commit -qm more --allow-empty; git clone -q --depth 1 file://{box.repo} ../shallow")
    assert scope("shallow") == scope("repo") == box.sh("git rev-parse HEAD~").strip()
    for origin in ("https://u:p@git.test/a/b.git", "git@git.test:a/b", "ssh://git@git.test:22/a/b.git/"):
        box.sh(f"git -C ../shallow remote set-url origin {origin}")
        assert scope("shallow") == "git.test/a/b"
    assert scope("repo", SANDBOXRUN_LEDGER_SCOPE="ours") == "ours"
    assert scope("home") == str(box.home)
