"""Landing by turn, and what the user changes meanwhile."""

import signal
import time
from contextlib import suppress

import pytest

from tests.support.box import SECRET, snapshot

from .conftest import TURNS

LINES = "".join(f"{number}\n" for number in range(1, 21))


def test_each_turn_lands_is_recorded_and_can_be_undone(each, agent):
    toy, before = agent(each), snapshot(each.repo)
    assert (
        toy.lands("mkdir bots/new; echo 1 > bots/new/a; echo 1 > bots/new/b; rm -r bots/old")
        == "sandboxrun: landed 4 files"
    )
    assert toy.turn("true") == {}
    toy.lands("echo 2 >> bots/new/a; rm bots/new/b; mkdir bots/old; echo again > bots/old/notes.txt")
    assert each.sh("cat bots/*/*") == "1\n2\nagain\n"
    result = toy.end()
    assert (result.code, result.report["outcome"], result.report["landings"]) == (0, "promoted", 2), result.err
    assert [record["event"] for record in each.audit()] == ["turn", "turn", "run"]
    patch, after = each.cli("diff").out, snapshot(each.repo)
    assert "+1\n+2\n" in patch and "-old\n+again" in patch and "new/b" not in patch
    assert each.cli("undo", "last", "--last").code == 0 and each.sh("cat bots/*/*") == "1\n1\n"
    assert each.cli("runs", "--json").json[0]["status"] == "partly applied"
    assert each.cli("undo", "last").code == 0 and snapshot(each.repo) == before
    assert each.cli("apply", "last").code == 0 and snapshot(each.repo) == after


def test_changes_in_folders_that_were_quiet_for_some_turns_land(each, agent):
    toy = agent(each)
    toy.lands("mkdir -p bots/x/y bots/z/y; echo x > bots/x/y/a; echo z > bots/z/y/a")
    for script in ("echo more >> bots/x/y/a", "mv bots/x bots/t; mv bots/z bots/x; mv bots/t bots/z", "rm bots/z/y/a"):
        assert toy.turn("true") == toy.turn("true") == {}
        toy.lands(script)
        assert each.sh("grep -r . bots | sort") == toy.begin("grep -r . bots | sort")


def test_a_refused_turn_is_told_once_and_lands_when_put_back(each, agent):
    toy = agent(each)
    answer = toy.turn("echo x > bots/a; echo x > README.md; echo x > stray; rm stray")
    assert "refused" in answer["person"] and "- README.md: not in write.allow" in answer["agent"]
    assert "agent" not in toy.turn("true") and not each.has("bots/a")
    toy.lands("echo readme > tmp; mv tmp README.md")
    assert "stray" in toy.turn("echo y > bots/b; echo x > stray; rm stray")["agent"]
    toy.lands("true")
    assert toy.end().code == 0 and each.has("bots/b")


@pytest.mark.parametrize("offence", ["echo x > .env; rm .env", f"echo {SECRET} > bots/leak"])
def test_a_security_finding_refuses_every_later_turn(box, agent, offence):
    toy = agent(box)
    assert set(toy.turn(offence)) == {"person"}
    assert "refused" in (told := toy.turn("rm -f bots/leak; echo x > bots/a")["person"]) and SECRET not in told
    assert box.cli("apply", "last", "--only-allowed").code == 0 and box.has("bots/a")
    assert toy.end().code == 120


def test_a_held_turn_lands_with_apply(box, agent):
    toy = agent(box, None)
    assert "held" in toy.turn("echo x > lefthook.yml; echo x > a")["person"] and not box.has("a")
    assert box.cli("apply", "last").code == 0 and box.has("lefthook.yml")
    toy.lands("echo y > a")
    assert toy.end().code == 0


def test_the_next_turn_builds_on_whatever_the_user_changed(each, agent):
    toy = agent(each)
    toy.lands("mkdir bots/new; echo 1 | tee bots/new/a bots/new/b bots/c; rm main.go; cat bots/old/notes.txt")
    each.sh("echo user >> bots/new/a; rm bots/new/b; echo user > bots/new/d; echo user > main.go; rm -r bots/old/sub")
    each.sh("echo user > x; mv x bots/old/notes.txt; mkdir -p bots/e/f; echo user > bots/e/f/g; ln -sf e bots/c")
    listing = "find bots main.go | sort; cat bots/new/* main.go bots/old/* bots/c/f/g"
    assert toy.begin(listing) == each.sh(listing)
    toy.lands("sed -i s/user/agent/ bots/new/* main.go bots/old/notes.txt; rm -r bots/e bots/c")
    assert each.sh("cat bots/*/* main.go") == "1\nagent\nagent\nagent\nagent\n"
    assert toy.end().code == 0


def test_an_overlay_shows_edits_during_a_turn_and_they_meet_at_the_merge(box, agent):
    toy = agent(box)
    toy.lands("seq 20 | tee bots/a bots/b")
    toy.begin("sed -i 1s/1/agent/ bots/a")
    box.sh("sed -i 20s/20/user/ bots/a bots/b; echo user >> README.md")
    toy.sees("tail -qn1 bots/a bots/b README.md", "20\nuser\nuser\n")
    assert "merged with your changes: bots/a" in toy.lands("true")
    toy.sees("sed -n '1p;$p' bots/a", "agent\nuser\n")
    toy.lands("sed -i 's/user/again/' bots/a")
    assert box.read("bots/a") == "agent" + LINES[1:].replace("20", "again") and toy.end().code == 0


def test_an_edit_during_a_turn_is_not_overwritten_by_what_the_agent_read_before(box, agent):
    toy = agent(box)
    toy.lands("seq 20 > bots/a")
    toy.begin("sed 1s/1/agent/ bots/a > $HOME/draft")
    box.sh("sed -i 20s/20/user/ bots/a")
    toy.sees("tail -n1 bots/a", "user\n")
    toy.sees("cp $HOME/draft bots/a", "")
    toy.lands("true")
    assert box.read("bots/a") == "agent" + LINES[1:].replace("20", "user")


def test_secrets_that_the_user_makes_stay_hidden(each, agent):
    each.write({".npmrc": f"//example.test/:_authToken=old{SECRET}\n"})
    toy = agent(each)
    toy.lands("mkdir bots/new; echo x > bots/new/a; ls src/.env bots/new/.env")
    each.sh(
        f"echo KEY=new-{SECRET} | tee src/.env bots/new/.env; ln .env bots/new/hard; ln -s ../../.env bots/new/soft"
    )
    each.sh("echo a=1 >> .npmrc")
    seen = toy.begin("cat src/.env bots/new/.env bots/new/* .npmrc")
    assert SECRET not in seen and "a=1" in seen
    assert toy.end().code == 0 and each.has("bots/new/.env")


def test_our_writes_follow_no_link_that_the_command_made(each, agent):
    toy = agent(each)
    (outside := each.root / "outside").mkdir()
    toy.lands("mkdir bots/new; echo 1 | tee bots/new/a bots/b")
    toy.begin(f"rm -r bots/new bots/b; ln -s {outside} bots/new; ln -s {outside}/b bots/b")
    each.sh("echo user | tee bots/new/a bots/new/c bots/b; echo user > main.go")
    assert toy.begin("cat main.go") == "user\n" and not list(outside.iterdir())


def test_commits_go_both_ways(each, agent):
    toy = agent(each)
    assert toy.lands("echo 1 > bots/a; git add bots; git commit -qm one") == "sandboxrun: landed 1 file and 1 commit"
    each.sh("git switch -qc user; echo user > bots/a; git add -f bots .env; git commit -qm user")
    seen = toy.begin("git branch --show-current; git log --format=%s; git status -suno; git show HEAD:.env")
    assert seen == "user\nuser\none\nstart\nsandboxrun-masked-0\n"
    toy.lands("echo 2 > bots/a")
    toy.lands("git commit -qam two")
    assert each.sh("git log --format=%s user; git status -suno") == "two\nuser\none\nstart\n"
    assert toy.end().code == 0 and "sandboxrun/" not in each.sh("git branch")


def test_an_undo_during_the_run_reaches_the_agent_and_stays(each, agent):
    toy = agent(each)
    toy.lands("echo 1 > bots/a")
    toy.lands("echo 2 > bots/a; git add bots; git commit -qm two")
    assert each.cli("undo", "last", "--last").code == 0
    assert toy.begin("cat bots/a; git log --format=%s") == "1\nstart\n"
    assert toy.end().code == 0 and each.cli("apply", "last").code == 0 and each.read("bots/a") == "1\n"


def test_a_whole_undo_changes_nothing_if_the_user_edited_between_landings(box, agent):
    toy = agent(box)
    toy.lands("echo 1 > bots/a")
    box.sh("echo user >> bots/a")
    toy.lands("echo 2 >> bots/a")
    assert toy.end().code == 0 and box.cli("undo", "last").code == 122 and box.read("bots/a") == "1\nuser\n2\n"


def test_deletes_count_over_the_whole_run(box, agent):
    toy = agent(box, "write: {allow: ['**'], max_deletes: 2}\nland: turn\n")
    toy.lands("rm README.md main.go; echo 1 | tee a b")
    toy.lands("rm a b")
    assert "deletes 3 files" in toy.turn("rm src/app.py")["person"]


def test_only_the_users_own_uncommitted_work_holds_a_reset(box, agent):
    box.sh("echo mine >> README.md")
    toy = agent(box, None)
    toy.lands("echo agent | tee README.md main.go new")
    toy.lands("git checkout main.go; git clean -qf new")
    assert "would undo your uncommitted work" in toy.turn("git checkout README.md")["person"]


def test_a_quota_counts_each_creation_once(box, agent):
    toy = agent(box, TURNS + "quotas: [{name: q, creates: bots/*.bot, max: 2, per: 1h}]\n")
    for script in ("echo 1 > bots/a.bot", "echo 2 > bots/a.bot", "git add bots; git commit -qm a", "echo > bots/b.bot"):
        toy.lands(script)
    assert "2 of 2" in toy.turn("echo > bots/c.bot")["person"]


def test_a_landing_does_not_change_what_git_ignores(box, agent):
    toy = agent(box, None)
    toy.lands("echo later > .gitignore")
    toy.lands("echo x > later; mkdir dist; echo x > dist/a")
    assert toy.end().code == 0 and box.has("later") and not box.has("dist")


def test_discarded_folders_are_not_copied_at_each_turn(box, agent):
    toy = agent(box, None)
    toy.lands("mkdir -p dist node_modules/a; mkfifo dist/pipe; truncate -s 1G a.log; echo x > a")
    assert not [path for path in box.state.glob("repos/*/runs/*/landings/**/*") if path.suffix == ".log"]
    assert toy.end().report["left_behind"] == {"a.log": True, "dist": True}


def test_a_kill_loses_neither_what_landed_nor_the_rest(each, agent):
    toy = agent(each)
    toy.lands("mkdir bots/new; echo 1 | tee bots/new/a bots/new/b bots/new/c")
    each.sh("echo user > bots/new/c; echo user > README.md")
    toy.begin("echo 2 >> bots/new/a; rm bots/new/b")
    toy.process.send_signal(signal.SIGKILL)
    toy.process.wait()
    assert [change["path"] for change in each.cli("show", "--json").json["changes"]] == ["bots/new/a", "bots/new/b"]
    assert each.cli("apply", "last").code == 0 and each.sh("cat bots/new/*") == "1\n2\nuser\n"


@pytest.mark.parametrize(
    "function", ["promotion.transaction.finish", "live.session.adopt_landing", "promotion.plan.stamp"]
)
def test_a_kill_during_a_landing_loses_nothing(box, agent, function):
    module, _, name = function.rpartition(".")
    box.launch_after(f"import sandboxrun.{module} as module; module.{name} = lambda *_, **__: os._exit(9)")
    toy = agent(box)
    with suppress(AssertionError):  # the agent may outlive sandboxrun for a moment
        toy.turn("echo 1 > bots/a; echo 1 > main.go")
    assert toy.process.wait() == 9
    box.launch_after("")
    assert box.cli("apply", "last").code == 0 and box.sh("cat bots/a main.go") == "1\n1\n"
    assert box.cli("undo", "last").code == 0 and not box.has("bots/a")


def test_a_flood_of_signals_is_slowed_and_records_nothing(box, agent):
    toy, began = agent(box), time.monotonic()
    toy.begin('for i in $(seq 23); do bash "$SANDBOXRUN_TURN_HOOK" end; done')
    assert time.monotonic() - began > 0.7 and not (box.state / "audit.jsonl").exists()


def test_review_and_a_later_layer_mean_landing_at_the_exit(box, agent):
    box.write({".sandboxrun.yaml": "version: 1\nland: exit\n"})
    toy = agent(box, None)
    assert toy.turn("echo x > a") == {} and not box.has("a")
    assert toy.end().code == 0 and box.has("a")
    assert box.run("true", flags=["--land", "turn"]).code == 125


def test_the_summary_gives_the_command_that_goes_on(box, agent):
    toy = agent(box, "home: keep\n" + TURNS)
    toy.turn("echo x > README.md")
    result = toy.end()
    assert f"sandboxrun --from {result.report['run']} --policy={box.root}/policy.yaml -- ./toy --again" in result.err
