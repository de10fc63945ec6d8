"""What users stored with the release opens whole in this version.

`old` starts the release, which writes the state. `box` starts the current code, which is known here only by its
command line. When one of these tests fails, teach the current code to read the old format.
"""

import json

import pytest

from tests.support.box import NARROW, WIDE, snapshot
from tests.support.servers import serve

WORK = (
    "echo more >> README.md; chmod +x main.go; rm -r bots/old/sub; mkdir -p a/empty; ln -s ../main.go a/link;"
    "rm src/app.py; mkdir src/app.py; printf '\\0' > \"$(printf 'src/app.py/\\377')\""
)
COMMIT = "echo new > added; git add added; git commit -qm 'Add a file'"
QUOTA = WIDE + "quotas: [{name: files, creates: 'a/*', max: 1, per: 1h, per_user: true}]\n"
TOKEN = "invented-91c7e04b5d2a8f36"

# Each of these ends the release at one point of a promotion or an undo. The release is frozen, so its names hold.
DIE = "import os\nfrom sandboxrun.promotion import transaction\ndie = lambda *_: os._exit(9)\n"
AFTER_TWO_RENAMES = DIE + "steps = [die, *[transaction.swap_in] * 2]; transaction.swap_in = lambda *a: steps.pop()(*a)"
BEFORE_THE_COMMIT = DIE + "transaction.landed.save = die"
AFTER_THE_COMMIT = DIE + "transaction.finish = die"
CRASHES = [
    pytest.param(AFTER_TWO_RENAMES, "rolled back", id="after two renames"),
    pytest.param(BEFORE_THE_COMMIT, "rolled back", id="before the commit point"),
    pytest.param(AFTER_THE_COMMIT, "finished", id="after the commit point"),
]


def before_and_after(box, script):
    """The repository as it is, and as the script would leave it without sandboxrun."""
    box.sh(f"cp -a . ../plain; cd ../plain; {script}")
    return snapshot(box.repo), snapshot(box.root / "plain")


def files_after(box, *arguments, code=0):
    result = box.cli(*arguments)
    assert result.code == code, result.out + result.err
    return snapshot(box.repo)


def without_additions(new, old):
    """A later version may add fields to its JSON. It may not drop or change any."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old, strict=True))
    return new


def same_json(box, old, *arguments):
    expected = old.cli(*arguments, "--json").json
    assert without_additions(box.cli(*arguments, "--json").json, expected) == expected
    return expected


def kill_during(box, script):
    process = box.paused(script, policy=WIDE + "hide: [/vault/]\n")
    process.kill()
    process.communicate()


def assert_has_the_commit(box, run):
    branch = f"sandboxrun/{run}"
    assert box.sh(f"git log --format='%an: %s' main..{branch}") == "Dev: Add a file\n"
    assert box.sh(f"git rev-parse {branch}~") == box.sh("git rev-parse main")
    assert box.sh(f"git diff --name-status main {branch}; git show {branch}:added; git fsck") == "A\tadded\nnew\n"


def test_a_held_run_is_shown_applied_and_undone(box, old):
    before, after = before_and_after(box, WORK)
    run = old.stays_out(WORK, None, 121, flags=["--review", "--label", "room=blue", "--task", "tidy"]).report["run"]
    assert same_json(box, old, "show")["labels"] == {"room": "blue"}
    assert [(listed["run"], listed["status"]) for listed in same_json(box, old, "runs")] == [(run, "held")]
    patch = box.cli("diff", run).out
    assert patch == old.cli("diff", run).out and "+more" in patch
    assert files_after(box, "apply", run) == after
    assert files_after(box, "undo", run) == before


def test_a_refused_run_keeps_its_policy_and_gives_up_only_its_allowed_part(box, old):
    before, allowed = before_and_after(box, "echo new > bots/a")
    old.stays_out("echo new > bots/a; echo new > README.md")
    box.policy(WIDE)  # The run is judged by the policy that it stored, not by what that file says now.
    assert [finding["path"] for finding in same_json(box, old, "show")["findings"]] == ["README.md"]
    assert files_after(box, "apply", "last", code=120) == before
    assert files_after(box, "apply", "last", "--only-allowed") == allowed


def test_a_failed_run_conflicts_with_a_later_edit_and_can_still_land(box, old):
    _, after = before_and_after(box, WORK)
    old.stays_out(f"{WORK}; exit 3", WIDE, 3)
    assert same_json(box, old, "show")["command"]["exit_code"] == 3
    box.write({"README.md": "mine\n"})
    edited = snapshot(box.repo)
    assert files_after(box, "apply", "last", code=122) == edited
    assert files_after(box, "apply", "last", "--overwrite") == after


def test_discarded_output_can_be_fetched(box, old):
    script = "echo new > added; mkdir dist; echo built > dist/out"
    _, after = before_and_after(box, script)
    old.lands(script, WIDE)
    assert same_json(box, old, "show")["discarded"] == ["dist"] and not box.has("dist")
    assert files_after(box, "apply", "last", "--only", "dist") == after


def test_a_promoted_run_is_undone_and_applied_again(box, old):
    before, after = before_and_after(box, WORK)
    old.lands(WORK, WIDE)
    assert same_json(box, old, "show")["status"] == "promoted"
    assert files_after(box, "undo", "last") == before
    assert files_after(box, "apply", "last") == after


def test_undo_brings_back_the_edit_that_the_release_overwrote(box, old):
    old.stays_out(WORK, WIDE, 121, flags=["--review"])
    box.write({"README.md": "mine\n"})
    edited = snapshot(box.repo)
    assert files_after(old, "apply", "last", "--overwrite") != edited
    assert files_after(box, "undo", "last") == edited


def test_a_secret_stays_refused_although_its_value_is_no_longer_known(box, old):
    before, allowed = before_and_after(box, "echo new > bots/b")
    old.stays_out(f"echo {TOKEN} > bots/a; echo new > bots/b", env={"SOME_API_KEY": TOKEN})
    assert [finding["rule"] for finding in same_json(box, old, "show")["findings"]] == ["builtin.secret"]
    assert files_after(box, "apply", "last", code=120) == before
    assert files_after(box, "apply", "last", "--only-allowed") == allowed


def test_a_secret_that_only_a_commit_holds_stays_refused(box, old):
    script = f"echo {TOKEN} > bots/a; git add bots; git commit -qm in; git rm -q bots/a; git commit -qm out"
    old.lands(script, env={"SOME_API_KEY": TOKEN})
    result = box.cli("apply", "last", "--commits")
    assert result.code == 120 and "builtin.secret" in result.err and box.sh("git branch") == "* main\n"


@pytest.mark.parametrize("history", ["whole", "cut"])
def test_kept_commits_land_as_a_branch(box, old, history):
    if history == "cut":
        box.sh("git commit -q --allow-empty -m second; git add -f .env; git commit -qm oops")
    result = old.lands(f"git log --format=%s; {COMMIT}", WIDE)
    assert ("start" in result.out) == (history == "whole")
    assert [commit["subject"] for commit in same_json(box, old, "show")["commits"]] == ["Add a file"]
    assert box.cli("apply", "last", "--commits").code == 0
    assert_has_the_commit(box, result.report["run"])


@pytest.mark.parametrize("has_committed", [False, True], ids=["files", "a commit"])
def test_the_work_of_a_killed_release_is_found_and_lands(each, release, has_committed):
    script = f"{COMMIT}; {WORK}" if has_committed else WORK
    _, after = before_and_after(each, script)
    kill_during(release(each), script)
    report = each.cli("show", "--json").json  # The release must not look first, since it would finish the run.
    changes = {(change["op"], change["path"]) for change in report["changes"]}
    assert {("modify", "README.md"), ("delete", "bots/old/sub/deep.txt"), ("add", "a/link")} <= changes
    assert (report["outcome"], report["findings"], len(report["commits"])) == ("failed", [], has_committed)
    assert files_after(each, "apply", "last", *["--commits"] * has_committed) == after
    if has_committed:
        assert_has_the_commit(each, report["run"])


@pytest.mark.parametrize(("crash", "end"), CRASHES)
def test_an_interrupted_promotion_is_recovered(box, release, crash, end):
    before, after = before_and_after(box, WORK)
    assert release(box, crash).run(WORK, QUOTA).code == 9
    assert snapshot(box.repo) != before and (snapshot(box.repo) == after) == (crash != AFTER_TWO_RENAMES)
    assert f"was {end}" in box.cli("runs").err
    if end == "finished":
        assert snapshot(box.repo) == after and files_after(box, "undo", "last") == before
    else:  # The quota lets it land only if the first charge was refunded.
        assert snapshot(box.repo) == before and files_after(box, "apply", "last") == after


@pytest.mark.parametrize(("crash", "end"), CRASHES)
def test_an_interrupted_undo_is_recovered(box, old, release, crash, end):
    before, after = before_and_after(box, WORK)
    run = old.lands(WORK, WIDE).report["run"]
    assert files_after(release(box, crash), "undo", run, code=9) != after
    assert f"the undo of run {run} was {end}" in box.cli("runs").err
    if end == "finished":
        assert snapshot(box.repo) == before and files_after(box, "apply", run) == after
    else:
        assert snapshot(box.repo) == after and files_after(box, "undo", run) == before


def test_a_quota_charge_still_counts_for_its_user_until_the_limit_is_raised(box, old):
    policy = QUOTA.replace("max: 1", "max: 1, max_from_env: MOST")
    old.lands("mkdir a; echo new > a/one", policy, flags=["--user", "ann"])
    assert "1 of 1 per 1h" in box.stays_out("echo new > a/two", policy, flags=["--user", "ann"]).err
    assert box.cli("apply", "last", env={"MOST": "2"}).code == 0 and box.has("a/two")
    box.lands("echo new > a/three", policy, flags=["--user", "bob"])


def test_a_task_stays_locked_until_it_is_unlocked(box, old):
    old.stays_out("echo new > bots/.env", flags=["--task", "tidy"])
    assert "sandboxrun unlock tidy" in box.stays_out("echo new > bots/a", code=123, flags=["--task", "tidy"]).err
    assert box.cli("unlock", "tidy").code == 0
    box.lands("echo new > bots/a", flags=["--task", "tidy"])


def test_lockdown_holds_until_it_is_lifted(box, old):
    assert old.cli("lockdown", "on", "--except", "example.test").code == 0
    assert box.stays_out("echo new > bots/a", code=123).blamed == {None: "lockdown"}
    assert box.cli("lockdown", "off").code == 0
    box.lands("echo new > bots/a")


def test_an_exported_bundle_is_imported_elsewhere(box, old, make_box):
    other, bundle = make_box(name="other"), str(box.root / "run.tar")
    _, after = before_and_after(other, WORK)
    old.stays_out(WORK, WIDE, 121, flags=["--review"])
    assert old.cli("export", "last", "-o", bundle).code == 0
    assert files_after(other, "import", bundle, "--policy", other.policy(WIDE)) == after


def test_the_audit_trail_verifies_before_and_after_it_is_extended(box, old):
    old.lands(WORK, WIDE, flags=["--label", "room=caf\u00e9"])
    old.stays_out("echo new > README.md")
    records = same_json(box, old, "audit")
    verify = ("audit", "verify", "--json", "--head", records[-1]["hash"])
    assert box.cli(*verify).json["records"] == len(records) == 2
    box.lands("echo new > bots/a")
    assert box.cli(*verify).json["records"] == 3
    assert box.audit()[:2] == records and box.audit()[2]["previous"] == records[1]["hash"]


def test_a_sink_gets_just_the_records_that_it_is_still_owed(box, old):
    """The runs lack the variable, or the release would start a sender, and that would import the current code."""
    policy = NARROW + "audit: {sinks: [{webhook: {url_env: HOOK}}]}\n"
    with serve() as server:
        old.lands("echo sent > bots/a", policy)
        assert old.cli("audit", "flush", env={"HOOK": server.url}).code == 0
        old.lands("echo owed > bots/b", policy)
        old.stays_out("echo owed > README.md", policy)
        assert len(server.seen) == 1
        [delivery] = box.cli("audit", "flush", "--json", env={"HOOK": server.url}).json
    assert (delivery["sent"], delivery["waiting"]) == (2, 0)
    assert [json.loads(request.body) for request in server.seen] == box.audit()


def test_a_stored_login_is_lent_to_the_agent_and_its_token_never_lands(box, old):
    login, file = {"claudeAiOauth": {"refreshToken": TOKEN, "expiresAt": 1}}, "~/.claude/.credentials.json"
    sign_in = f"mkdir -p ~/.claude; echo '{json.dumps(login)}' > {file}"
    assert old.cli("login", "claude", "--", "sh", "-ec", sign_in).code == 0
    lent = box.lands(f"cat {file}", NARROW + "agent: claude\n").json["claudeAiOauth"]
    assert lent["refreshToken"].startswith("sandboxrun-placeholder-") and lent["expiresAt"] > 1
    assert box.stays_out("cat > bots/a", stdin=TOKEN).blamed == {"bots/a": "builtin.secret"}


def test_an_agents_kept_home_is_still_there_and_hidden_files_stay_hidden(box, old):
    policy, env = NARROW + "agent: claude\nhome: keep\n", {"ANTHROPIC_API_KEY": TOKEN}
    old.lands("mkdir -p ~/.claude/projects/p; echo earlier > ~/.claude/projects/p/talk.jsonl", policy, env=env)
    out = box.lands("cat ~/.claude/projects/p/talk.jsonl; cat .env vault/* || true", policy, env=env).out
    assert out == "earlier\n"
