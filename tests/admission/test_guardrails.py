import os
import sys

import pytest

from tests.support.box import NARROW, SECRET, WIDE

QUOTA = WIDE + "quotas: [{name: bots, creates: 'bots/*/bot.yaml', field: type, max: 2, per: 1h%s}]\n"
RETRY = NARROW + "recovery: {reprompt: 2, reduce_to: small}\nprofiles: {small: {write: {allow: [bots/small/]}}}\n"


def bot(name):
    return f"mkdir bots/{name}; echo 'bot: {{type: robot}}' > bots/{name}/bot.yaml"


def test_a_denial_says_what_to_set_and_records_claim_and_fact(box):
    flags = ["--user", "@ann", "--label", "room=a=b"]
    result = box.stays_out("echo ran", "users: {from_env: WHO}\n", 123, flags=flags)
    assert result.out == "" and "WHO" in result.err
    assert {key: box.audit()[0][key] for key in ("outcome", "user", "uid", "labels")} == {
        "outcome": "denied",
        "user": "@ann",
        "uid": os.getuid(),
        "labels": {"room": "a=b"},
    }


def test_an_env_file_is_ours_alone_and_is_hidden(box):
    box.write({"settings": f'\ufeffexport WHO="@b, @ann"\r\n# note\r\n\r\nTOKEN={SECRET}\r\n'})
    flags = ["--user", "@ann", "--env-file", "settings"]
    out = box.lands("env; test ! -e settings", "users: {from_env: WHO}\n", flags=flags).out
    assert SECRET not in out and "WHO" not in out
    box.write({"settings": f"A=1\n\nTOKEN {SECRET}\n"})
    error = box.stays_out("true", code=125, flags=flags).err
    assert "settings:3" in error and SECRET not in error


def test_a_required_file_must_hold_and_is_then_frozen(box):
    policy = WIDE + "requires: [{name: plan, files: PLAN.md, expect: {status: approved}}]\n"
    box.stays_out("true", policy, 123)
    box.write({"PLAN.md": "---\nstatus: approved\n---\n"})
    assert list(box.lands("echo x > a", policy).report["required"]) == ["PLAN.md"]
    assert "PLAN.md" in box.stays_out("echo more >> PLAN.md", policy).blamed


def test_a_quota_counts_only_what_landed(box):
    policy = QUOTA % ""
    box.stays_out(bot("a") + "; exit 1", policy, 1)
    assert box.during(bot("b"), "mkdir bots/b; echo mine > bots/b/bot.yaml", policy=policy).code == 122
    box.lands(f"{bot('c')}; {bot('d')}", policy)
    assert [(made["id"], made["field"]) for made in box.audit()[-1]["creations"]] == [("c", "robot"), ("d", "robot")]
    error = box.stays_out(bot("e"), policy).err
    assert "2 of 2 per 1h" in error and "retry in" in error
    assert box.cli("apply", "last").code == 120


def test_a_promotion_that_crashed_is_refunded(box):
    launcher = box.launcher
    crash = "import os; from sandboxrun.audit import chain; chain.append = lambda *_, **__: os._exit(9)"
    box.launcher = [sys.executable, "-I", "-c", f"{crash}; import sandboxrun.__main__"]
    assert box.run(f"{bot('a')}; {bot('b')}", QUOTA % "").code == 9
    box.launcher = launcher
    box.lands(bot("c"), QUOTA % "")


def test_racing_runs_never_exceed_a_quota_and_users_have_their_own(box):
    policy = box.policy(QUOTA % ", per_user: true")
    starts = (["--policy", policy, "--user", f"u{n % 2}", "--", "sh", "-c", bot(f"n{n}")] for n in range(8))
    codes = [box.finish(process).code for process in [box.start(arguments) for arguments in starts]]
    assert sorted(codes[::2]) == sorted(codes[1::2]) == [0, 0, 120, 120]


def test_a_run_quota_denies(box):
    policy = "quotas: [{name: runs, max: 1, per: 1h}]\n"
    assert [box.run("true", policy).code for _ in range(2)] == [0, 123]


def test_a_delegate_can_only_narrow_and_the_audit_shows_the_chain(box):
    parent = box.lands("true", NARROW + "profiles: {guest: {write: {allow: [main.go]}}}\n").report["run"]
    box.stays_out("echo x > README.md", WIDE, flags=["--parent", parent])
    child = box.lands("test ! -e vault; echo x > bots/a", None, flags=["--parent", parent]).report["run"]
    box.stays_out("echo x > bots/b", None, flags=["--parent", child, "--profile", "guest"])
    assert box.audit()[-1]["parents"] == [child, parent]


@pytest.mark.parametrize(
    "text", ["extends: /etc/passwd", "audit: {sinks: [{command: [id]}]}", "recovery: {reprompt: 2}"]
)
def test_a_repositorys_own_file_can_name_nothing_on_the_host(box, text):
    box.write({".sandboxrun.yaml": f"version: 1\n{text}\n"})
    assert "can only narrow" in box.stays_out("true", None, 125).err


def test_a_repositorys_own_file_narrows_the_default(box):
    box.write({".sandboxrun.yaml": "version: 1\nwrite: {deny: [main.go]}\nmounts: [/etc]\n"})
    box.lands("test ! -e /etc/shadow; echo x > a", None)
    box.stays_out("echo x > main.go", None)


def test_a_policy_that_extends_itself_is_an_error(box):
    assert "leads back" in box.stays_out("true", "extends: policy.yaml\n", 125).err


def test_a_denied_program_does_not_start_and_the_run_stays_refused(each):
    result = each.stays_out("echo x > a; git add a; git -c a.b=c commit -nm x || git log --format=%s", "ci.yaml")
    assert result.out == "start\n" and result.blamed == {None: "commands.deny"}
    assert each.cli("apply", "last").code == 120
    each.stays_out(["git", "push"], "ci.yaml")


def test_with_an_allowlist_nothing_else_starts(box):
    box.sh("printf '#!/usr/bin/env sh\\ncat README.md; ls || true' > job; chmod +x job")
    assert box.stays_out(["./job"], "commands: {allow: [cat]}\n").out == "readme\n"


def test_too_many_programs_stop_the_run(box):
    box.lands("/bin/true; /bin/true", "limits: {commands: 2}\n")
    box.stays_out("while :; do /bin/true || :; done", "limits: {commands: 2}\n", 124)


def test_a_retry_has_the_same_input_the_permitted_changes_and_the_findings(each):
    first = "echo first; cat > bots/a; rm -r bots/old; echo x > README.md"
    second = 'grep -o README.md "$SANDBOXRUN_FEEDBACK"; cat - bots/a README.md; test ! -e bots/old'
    result = each.lands(f'if [ -z "$SANDBOXRUN_FEEDBACK" ]; then {first}; else {second}; fi', RETRY, stdin="in\n")
    assert result.out == "README.md\nin\nin\nreadme\n" and each.has("bots/a") and not each.has("bots/old")
    assert [(record["attempt"], record["step"]) for record in each.audit()] == [(1, "reprompt"), (2, "finish")]


def test_the_ladder_ends_with_a_person(box):
    result = box.stays_out("echo x > bots/a; echo x > README.md; echo out", RETRY, 121)
    assert result.out == "out\n" and "escalated" in result.err
    assert [record["step"] for record in box.audit()] == ["reprompt", "reprompt", "reduce", "escalate"]
    assert box.cli("apply", "last").code == 120


def test_a_success_under_the_reduced_profile_is_held(box):
    script = "if [ -e bots/small ]; then echo x >> bots/small/n; fi; mkdir -p bots/small; touch bots/small/n; "
    result = box.stays_out(script + '[ "$(wc -l < bots/small/n)" = 3 ] || echo x > README.md', RETRY, 121)
    assert not result.report["findings"] and box.cli("apply", "last").code == 0


def test_an_edit_between_attempts_is_a_conflict(box):
    first = "echo agent >> main.go; echo x > README.md; echo ready >&2; read go"
    script = f'[ -n "$SANDBOXRUN_FEEDBACK" ] || {{ {first}; }}'
    process = box.start(box.arguments(script, RETRY))
    assert process.stderr.readline() == "ready\n"
    box.write({"main.go": "mine\n"})
    assert box.finish(process, "go\n").code == 122 and box.read("main.go") == "mine\n"


def test_a_security_finding_is_not_retried_and_locks_the_task(box):
    box.stays_out("echo x > bots/.env", RETRY, flags=["--task", "t"])
    assert [record["step"] for record in box.audit()] == ["terminate"]
    box.stays_out("true", code=123, flags=["--task", "t"])
    box.lands("true", flags=["--task", "other"])
    assert box.cli("unlock", "t").code == 0
    box.lands("true", flags=["--task", "t"])


def test_the_shipped_policies(box):
    box.lands("cat README.md; git status -s; git diff; echo x > /tmp/a", "reviewer")
    box.stays_out("mkdir __pycache__; rmdir __pycache__", "reviewer")
    box.stays_out("echo x > src/my_secrets.py", "coder", 121)


def test_a_ledger_that_does_not_answer_is_asked_only_once(box):
    box.launch_after(
        "import sandboxrun.admission.locks as m\n"
        "def fail(*_): print('asked', file=sys.stderr); raise m.Unreachable('it is down', 'wait')\n"
        "m.open_ledger = fail"
    )
    result = box.stays_out("true", code=123, flags=["--task", "nightly"])
    assert result.blamed == {None: "ledger"} and result.err.count("asked") == 1
