"""What becomes of what the command did with git."""

import re

import pytest

from tests.support.box import NARROW, WIDE

COMMITS = WIDE + "git: commits\n"
ADD = "echo x > a; git add a; git commit -qm added"


def test_commits_anywhere_are_named_and_land_later(box):
    script = f"git switch -qc side; {ADD}; git switch -q --detach main; git commit -q --allow-empty -m loose"
    result = box.lands(f"{script}; git switch -q main; echo y >> main.go; git stash -q", WIDE)
    assert result.report["outcome"] == "unchanged"
    assert all(word in result.err for word in ("added", "loose", "WIP on main", "--commits"))
    box.sh("printf '#!/bin/sh\\ntouch ../ran' > .git/hooks/reference-transaction; chmod +x .git/hooks/*")
    assert box.cli("apply", "last", "--commits").code == 0
    assert box.sh(f"git show sandboxrun/{result.report['run']}:a; git fsck --no-dangling") == "x\n"
    assert len(box.sh("git branch").splitlines()) == 4 and not box.has("../ran")
    assert box.cli("show", "--json").json["status"] == "promoted"


def test_a_cut_history_is_replayed_onto_the_moved_head(box):
    box.sh("git add -f .env; git commit -qm oops")
    result = box.during(ADD, "echo 2 >> main.go; git commit -qam mine", policy=COMMITS)
    branch = result.report["commits"][0]["branch"]
    assert box.sh(f"git log --format=%s {branch}; git diff --name-status HEAD {branch}").split() == (
        ["added", "mine", "oops", "start", "A", "a"]
    )
    assert box.sh("git status -s a") == "?? a\n"


@pytest.mark.parametrize("path", ["other", "bots/a.env", "dist/x"])
def test_a_path_that_only_a_commit_holds_is_judged(box, path):
    add = f"git update-index --add --cacheinfo 100644,$(echo x | git hash-object -w --stdin),{path}; git commit -qm a"
    result = box.stays_out(f"{add}; git rm -q --cached {path}; git commit -qm b", NARROW + "git: commits\n")
    assert path in result.blamed and box.cli("apply", "last", "--commits").code == 120
    assert box.sh("git branch") == "* main\n"


def test_commits_outlive_a_killed_sandboxrun(box):
    process = box.paused(ADD, policy=WIDE)
    process.kill()
    process.communicate()
    assert box.cli("apply", "last", "--commits").code == 0
    assert box.sh("git log -1 --format=%s --branches='sandboxrun/*'") == "added\n"


def test_nothing_in_the_scratch_git_is_obeyed(box):
    spoil = "rm .git/config .git/objects/info/alternates; mkfifo .git/config .git/objects/info/alternates .git/refs/x"
    result = box.lands(f"{ADD}; {spoil}; chmod 0 .git/refs .git", COMMITS)
    assert result.report["commits"][0]["branch"]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("git reset -q --hard", 121),
        ("git checkout -q .", 121),
        ("git stash -q; echo more >> README.md", 121),
        ("git restore .; echo more >> README.md", 121),
        ("git clean -fq", 121),
        ("git commit -q --amend -m other", 121),
        ("git status; echo new > README.md; rm draft", 0),
        ("git stash -qu; git stash pop -q; echo new > README.md; rm draft", 0),
    ],
)
def test_undoing_is_held_and_editing_is_not(box, script, code):
    box.write({"README.md": "readme\nmine\n", "draft": "mine\n"})
    result = box.run(script, WIDE + "hide: [/vault/]\n")
    assert result.code == code, result.err


def test_commits_in_a_moved_repository_or_an_added_worktree_are_named(each):
    each.sh("git clone -q . lib")
    script = f"(cd lib; {ADD}); mv lib moved; git worktree add -q --detach ~/w; cd ~/w; {ADD}-aside"
    assert {commit["subject"] for commit in each.lands(script, WIDE).report["commits"]} == {"added", "added-aside"}


def test_commits_in_a_new_repository_or_submodule_stay_where_the_summary_says(box):
    identity = "git config --global user.name A; git config --global user.email a@example.test"
    submodule = f"git -c protocol.file.allow=always submodule -q add $PWD/new sub; cd sub; git rm -q a; {ADD}2 a"
    script = f"{identity}; git init -q new; (cd new; {ADD}); {submodule.replace('x >', 'y >')}"
    notes = re.findall(r"stay in (\S+)", box.run(script, WIDE).err)
    folders = [f"{notes[0]}/sub", notes[1]]
    logs = [box.sh(f"git --git-dir={folder} --work-tree=. log --format=%s") for folder in folders]
    assert logs == ["added2\nadded\n", "added\n"]


def test_undoing_is_held_when_the_programs_are_not_known(box):
    box.write({"README.md": "readme\nmine\n"})
    process = box.paused("git restore .; echo more >> README.md", policy=WIDE)
    process.kill()
    process.communicate()
    assert "builtin.uncommitted" in [finding["rule"] for finding in box.cli("show", "--json").json["findings"]]


def test_a_nested_checkout_that_becomes_a_link_is_judged(box):
    box.sh("git clone -q . lib")
    box.stays_out("git -C lib status -s; rm -rf lib; ln -s src lib", WIDE)
