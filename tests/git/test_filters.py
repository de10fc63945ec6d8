"""With filters and conversions, git inside gives the files and commits that git outside would."""

import pytest

from sandboxrun.repo.git import open_checkouts
from tests.support.box import SECRET, WIDE

COMMITS = WIDE + "git: commits\n"
EVERY_OBJECT = "git cat-file --batch-all-objects --batch | tr -cd '[:print:]'"
SET_UP = {
    "lfs": "git lfs install > /dev/null; echo 'data/* filter=lfs -text' > .gitattributes",
    "git-crypt": "git-crypt init > /dev/null; echo 'data/* filter=git-crypt' > .gitattributes",
    "other": "git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m';"
    "echo 'data/* filter=rot' > .gitattributes",
}


def two_versions(box, kind):
    box.sh(f"{SET_UP[kind]}; mkdir data; echo first > data/a; git add data .gitattributes; git commit -qm first")
    box.sh("echo second > data/a; git commit -qam second")


@pytest.mark.parametrize("kind", SET_UP)
def test_restoring_a_file_gives_its_real_content(each, kind):
    two_versions(each, kind)
    assert each.lands("echo x >> data/a; git checkout -q -- data/a", WIDE).report["outcome"] == "unchanged"
    each.lands("git checkout -q HEAD~ -- data/a", WIDE)
    assert each.read("data/a") == "first\n"


def test_the_command_itself_reads_what_lfs_holds(each):
    two_versions(each, "lfs")
    assert each.lands("git checkout -q HEAD~ -- data/a; cat data/a", WIDE).out == "first\n"


@pytest.mark.parametrize("then", ["git reset -q", "git commit -qm oops; git rm -q data/.env.prod; git commit -qm fix"])
def test_lfs_objects_stay_out_of_reach_if_one_may_be_of_a_hidden_file(box, then):
    two_versions(box, "lfs")
    box.sh(f"echo {SECRET} > data/.env.prod; git add -f data; {then}")
    assert SECRET not in box.lands("grep -r canary /run/sandboxrun .git || true", WIDE).out


@pytest.mark.parametrize("kind", SET_UP)
def test_a_commit_is_stored_through_the_filter(box, kind):
    two_versions(box, kind)
    run = box.lands("echo in-the-clear >> data/a; git commit -qam more", COMMITS).report["run"]
    assert "in-the-clear" not in box.sh(EVERY_OBJECT)
    assert box.sh(f"git cat-file --filters sandboxrun/{run}:data/a") == "second\nin-the-clear\n"


def test_what_a_commit_puts_in_lfs_is_scanned(box):
    two_versions(box, "lfs")
    script = f"echo {SECRET} > data/b; git add data; git commit -qm b; git rm -q data/b; git commit -qm gone"
    assert box.stays_out(script, COMMITS + "hide: [/vault/]\n").blamed == {"data/b": "builtin.secret"}


def test_ciphertext_that_cannot_be_decoded_never_lands(box):
    two_versions(box, "git-crypt")
    result = box.stays_out("git checkout -q HEAD~ -- data/a; echo x >> data/a; echo work > other", WIDE, 121)
    assert result.blamed == {"data/a": "builtin.filter"}
    assert box.cli("apply", "last").code == 0 and box.read("data/a") == "second\n" and box.has("other")


def test_the_script_of_a_filter_waits_for_review(box):
    box.sh("echo cat > clean.sh; git config filter.own.clean 'sh clean.sh'")
    assert box.stays_out("echo id >> clean.sh", WIDE, 121).blamed == {"clean.sh": "builtin.held"}


@pytest.mark.parametrize(
    ("set_up", "encode"),
    [
        ("echo 'a eol=crlf' > .gitattributes", "sed 's/$/\\r/'"),
        ("git config core.autocrlf true; touch .gitattributes", "sed 's/$/\\r/'"),
        ("echo 'a ident' > .gitattributes", "cat"),
        ("echo 'a working-tree-encoding=UTF-16LE' > .gitattributes", "iconv -t UTF-16LE"),
        ("git lfs install > /dev/null; echo 'a filter=lfs' > .gitattributes", "cat"),
        ("git-crypt init > /dev/null; echo 'a filter=git-crypt' > .gitattributes", "cat"),
    ],
)
def test_resetting_uncommitted_work_is_held_whatever_the_conversion(box, set_up, encode):
    box.sh(f"{set_up}; echo '$Id$' | {encode} > a; git add a .gitattributes; git commit -qm a; rm a; git checkout -q a")
    box.sh("cat a a > b; mv b a")
    assert box.stays_out("git checkout -q -- a", WIDE, 121).blamed == {"a": "builtin.uncommitted"}


ROT = "tr a-z n-za-m\n"


@pytest.mark.parametrize(
    "set_up",
    [
        "git config filter.own.clean 'sh tools/own'",
        "git config filter.own.clean '\"$(git rev-parse --show-toplevel)\"/tools/own'",
        "git config filter.own.clean own",
        'git config include.path ../common; git config -f common filter.own.clean "touch $HOME/ran; cat"',
    ],
)
def test_a_filter_that_a_run_could_write_never_runs_and_its_commit_stays_out(box, set_up):
    box.env["PATH"] = f"{box.repo}/tools:{box.env['PATH']}"
    box.write({"tools/own": ROT, ".gitattributes": "a filter=own\n", "a": "one\n"})
    box.sh(f"chmod +x tools/own; {set_up}; git config filter.own.required true; git add a tools; git commit -qm a")
    if box.run(f"echo 'touch {box.home}/ran' >> tools/own", WIDE).code:
        assert box.cli("apply", "last").code == 0
    box.sh("rm -f ~/ran; touch a")
    assert box.stays_out("echo in-the-clear > a; git commit -qm b a", COMMITS).blamed["a"] == "builtin.filter"
    assert box.cli("apply", "last", "--commits").code != 0
    box.lands("echo two > a; git status", WIDE)
    assert not (box.home / "ran").exists() and "in-the-clear" not in box.sh(EVERY_OBJECT)


def test_without_its_filter_a_file_is_neither_restored_encoded_nor_taken_for_clean(box):
    box.write({"rot": ROT, ".gitattributes": "a filter=own\n", "a": "one\n"})
    box.sh("git config filter.own.clean 'sh rot'; git config filter.own.smudge 'sh rot'; git add a; git commit -qm a")
    box.write({"a": "mine\n"})
    assert box.stays_out("git checkout -q -- a", WIDE, 121).blamed == {"a": "builtin.filter"}
    assert list(open_checkouts(str(box.repo), [""], box.env)[0].dirty(["a"])) == ["a"]


def test_our_git_runs_no_hook_monitor_or_driver(box):
    box.write({"x": f"#!/bin/sh\ntouch {box.home}/ran\n", ".gitattributes": "* diff=x merge=x\n"})
    keys = "core.fsmonitor hook.a=b.command diff.x.textconv diff.x.command diff.external merge.x.driver"
    box.sh(f"chmod +x x; ln -s ../../x .git/hooks/reference-transaction; for k in {keys}; do git config $k ./x; done")
    box.sh("git config hook.a=b.event reference-transaction")
    box.lands("echo more >> README.md; git commit -qam more", COMMITS)
    assert not (box.home / "ran").exists()
    checkout = open_checkouts(str(box.repo), [""], box.env)[0]
    assert checkout.lines("-c", "alias.get=config", "get", "hook.a=b.enabled") == ["false"]


def test_a_file_named_like_an_argument_does_not_stop_lfs(box):
    box.write({"clean": "", "filter-process": ""})
    two_versions(box, "lfs")
    box.lands("echo more >> data/a; git commit -qam more", COMMITS)
