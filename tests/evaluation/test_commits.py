"""Commits pass the same evaluation as files."""

import pytest

from tests.support.box import WIDE

COMMITS = WIDE + "git: commits\n"
SAFE = "checks: [{name: safe, files: 'bots/*/bot.yaml', forbid: {unsafe: true}}]\n"
QUOTA = "quotas: [{name: bots, creates: 'bots/*/bot.yaml', max: %d, per: 1h}]\n"
PASSES = "checks: [{name: tests, run: [sh, -ec, 'test ! -e broken; test ! -e draft; grep -q package main.go']}]\n"


def commit(script):
    return f"{script}; git add -A; git commit -qm step"


def aside(*scripts):
    """Make one commit for each script on a side branch, so that no file is left changed."""
    return "; ".join(["git switch -qc side", *map(commit, scripts), "git switch -q main"])


def bot(name, text="safe: true"):
    return f"mkdir -p bots/{name}; echo '{text}' > bots/{name}/bot.yaml"


def branches(box):
    return box.sh("git branch --list 'sandboxrun/*'").split()


@pytest.fixture
def box(box):
    box.sh("rm -r vault")
    return box


@pytest.mark.parametrize("later", [(), (bot("a"),), ("rm -r bots/a",)])
def test_a_file_check_sees_every_commit(box, later):
    result = box.stays_out(aside(bot("a", "unsafe: true"), *later), COMMITS + SAFE)
    assert result.blamed == {"bots/a/bot.yaml": "checks"} and not branches(box)


def test_a_check_reads_the_commit_and_not_the_users_files(box):
    policy = COMMITS + "checks: [{files: 'bots/*/bot.yaml', beside: prompt.md}]\n"
    box.write({"bots/a/prompt.md": "not committed"})
    side = f"git switch -qc side; {bot('a')}; git add bots/a/bot.yaml; git commit -qm a; git switch -q main"
    assert box.stays_out(side, policy).blamed == {"bots/a/prompt.md": "checks"}
    box.sh("rm -r bots/a")
    box.lands(aside("mkdir bots/b; echo x > bots/b/prompt.md", bot("b")), policy)


def test_a_check_follows_a_link_that_an_earlier_commit_made(box):
    first = "mkdir bots/a; echo 'safe: true' > real; ln -s ../../real bots/a/bot.yaml"
    assert box.stays_out(aside(first, "echo 'unsafe: true' > real"), COMMITS + SAFE).blamed == {
        "bots/a/bot.yaml": "checks"
    }


def test_a_checks_command_runs_on_the_end_of_the_branch(each):
    each.sh("rm -r vault")
    assert "tests: it exited with 1" in each.stays_out(aside("touch broken", "touch other"), COMMITS + PASSES).err
    assert not branches(each)
    each.lands(aside("touch broken", "rm broken; touch other"), COMMITS + PASSES)
    assert len(branches(each)) == 1


def test_a_checks_command_sees_no_uncommitted_work_in_a_branch(box):
    box.write({"draft": "", "main.go": "emptied"})
    box.lands("git switch -qc side; touch a; git add a; git commit -qm a; git switch -q main", COMMITS + PASSES)


def test_a_branch_cannot_grade_itself(box):
    box.write({"test.sh": "test ! -e broken"})
    box.sh(commit("true"))
    result = box.stays_out(aside("echo true > test.sh", "touch broken"), COMMITS + "checks: [{run: [sh, test.sh]}]\n")
    assert {finding["action"] for finding in result.report["findings"]} == {"hold", "refuse"}


def test_commits_that_land_later_are_checked_then(box):
    box.lands(aside(bot("a", "unsafe: true")), WIDE + SAFE)
    assert box.cli("apply", "last", "--commits").code == 120 and not branches(box)


def test_a_quota_counts_the_files_of_commits(box):
    assert box.stays_out(aside(bot("a"), bot("b")), COMMITS + QUOTA % 1).blamed == {None: "quotas"}
    assert not branches(box)
    assert [made["id"] for made in box.lands(aside(bot("a")), COMMITS + QUOTA % 1).report["creations"]] == ["a"]
    box.stays_out(bot("b"), COMMITS + QUOTA % 1)


@pytest.mark.parametrize("git", ["git: commits\n", ""])
def test_a_file_that_lands_and_is_committed_counts_once(box, git):
    box.lands(commit(bot("a")), WIDE + git + QUOTA % 2)
    assert box.cli("apply", "last", "--commits").code == 0 and branches(box)
    box.lands(bot("b"), WIDE + QUOTA % 2)
    box.stays_out(bot("c"), WIDE + QUOTA % 2)


def test_files_that_a_commit_moves_are_not_deleted(box):
    policy = "git: commits\nwrite: {allow: ['**'], max_deletes: 1}\n"
    box.lands(aside("git mv bots/old bots/new"), policy)
    assert box.stays_out(aside("git rm -qr bots/old"), policy, code=121).blamed == {None: "write.max_deletes"}
