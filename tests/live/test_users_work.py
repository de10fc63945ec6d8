"""Awkward things that a user does beside a live run, none of which may lose work, leak or stall the agent."""

import os
import signal
import tempfile

import pytest

from tests.support.box import SECRET

OPEN = "write: {allow: ['**']}\nland: turn\ngit: follow\n"


def test_a_reset_is_held_for_work_that_the_user_added_between_two_landings(each, agent):
    toy = agent(each, OPEN)
    toy.lands("echo 1 >> README.md")
    each.sh("echo precious >> README.md")
    toy.lands("echo 2 >> README.md")
    assert "would undo your uncommitted work" in toy.turn("git reset -q --hard")["person"]
    assert "precious" in each.read("README.md")


def test_an_untracked_file_can_be_removed_after_branching_and_committing(box, agent):
    toy = agent(box, OPEN)
    toy.lands("git switch -qc feature; echo 1 > y; git add y; git commit -qm y")
    box.sh("echo 1 > scratch.txt")
    toy.lands("rm scratch.txt")


def test_landings_from_another_filesystem_do_not_disturb_the_run(box, agent):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        box.env["SANDBOXRUN_STATE_DIR"] = f"{state}/state"
        toy = agent(box, OPEN)
        toy.lands("for i in $(seq 300); do mkdir -p d/$((i % 20)); echo $i > d/$((i % 20))/$i; done")
        toy.lands("mv d e")
        assert box.cli("undo", "last", "--last").code == 0
        toy.sees("find d -type f | wc -l", "300\n")
        assert toy.end().code == 0 and not list(box.repo.glob(".sandboxrun-*"))


@pytest.mark.parametrize("before", ["mkdir bots/old/__pycache__; : > bots/old/__pycache__/a", "rm -r bots/old/sub"])
def test_a_folder_that_the_user_renames_can_be_read(each, agent, before):
    toy = agent(each, OPEN)
    toy.turn(before)
    each.sh("mv bots/old bots/new")
    toy.sees("cat bots/new/notes.txt; ls bots/old/notes.txt bots/old/sub 2> /dev/null", "old\n")


def test_a_path_that_is_put_back_gives_way_to_the_users_edit(each, agent):
    toy = agent(each)
    assert "refused" in toy.turn("echo x >> README.md; echo 1 > bots/a")["person"]
    each.sh("echo user >> README.md")
    toy.lands("git checkout -q README.md")
    toy.sees("cat README.md", "readme\nuser\n")
    assert toy.end().code == 0 and each.read("README.md") == "readme\nuser\n"


def test_a_second_deletion_is_shown(each, agent):
    toy = agent(each, OPEN)
    each.sh("rm -r src")
    toy.sees("test -e src || echo gone", "gone\n")
    toy.lands("mkdir src; echo 1 > src/a")
    each.sh("rm -r src")
    toy.sees("test -e src || echo gone", "gone\n")


def test_a_file_that_comes_and_goes_within_a_turn_is_gone(box, agent):
    toy = agent(box, OPEN)
    box.sh("rm main.go")
    toy.begin("true")
    box.sh("echo 1 > main.go")
    toy.sees("cat main.go", "1\n")
    box.sh("rm main.go")
    toy.sees("test -e main.go || echo gone", "gone\n")


def test_a_secret_stays_hidden_under_a_new_name(each, agent):
    toy = agent(each, OPEN + "hide: [/vault/]\n")
    toy.lands("echo 1 > y")
    each.sh("mv .env notes.txt; mv vault safe; echo new > seen")
    toy.sees("cat seen", "new\n")
    assert SECRET not in toy.begin("cat notes.txt safe/*")


def test_the_users_commit_leaves_staged_what_the_agent_has_staged(each, agent):
    toy = agent(each, OPEN)
    toy.lands("echo 1 > y; git add y")
    each.sh("echo user >> README.md; git commit -qam user")
    toy.sees("git log -1 --format=%s; git status -s -uno", "user\nA  y\n")


def test_the_users_mode_of_a_folder_is_shown(each, agent):
    toy = agent(each, OPEN)
    toy.lands("echo 1 >> bots/old/notes.txt")
    each.sh("chmod 700 bots/old")
    toy.sees("stat -c %a bots/old", "700\n")
    toy.lands("chmod 750 bots/old")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read every file")
def test_a_file_that_cannot_be_read_is_not_landed_empty(each, agent):
    toy = agent(each, OPEN)
    each.sh("(umask 777; echo 2 > new)")
    toy.begin("true")
    each.sh("rm -f new")
    assert toy.lands("echo 1 > y") == "sandboxrun: landed 1 file" and not each.has("new")


def test_undone_landings_are_neither_counted_nor_offered_again(box, agent):
    toy = agent(box, OPEN)
    toy.lands("echo 1 > y")
    toy.lands("echo 2 > y")
    undone = box.cli("undo", "last")
    assert "delete y" in undone.out + undone.err and "sandboxrun apply" not in undone.out + undone.err
    toy.sees("test -e y || echo gone", "gone\n")
    assert toy.end().report["outcome"] == "unchanged"


def test_an_undone_run_can_be_tried_but_must_be_applied_to_go_on(box, agent):
    toy = agent(box, OPEN)
    toy.lands("echo 1 > y")
    toy.lands("echo 2 >> y")
    assert toy.end().code == box.cli("undo", "last").code == 0
    assert box.cli("exec", "last", "--", "cat", "y").out == "1\n2\n"
    assert "sandboxrun apply" in box.stays_out("true", OPEN, 125, flags=["--from", "last"]).err


def test_a_suspended_run_says_so(box, agent):
    toy = agent(box, OPEN)
    toy.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, toy.process.pid, os.WSTOPPED)
    assert "is suspended" in box.cli("show", "last").err
