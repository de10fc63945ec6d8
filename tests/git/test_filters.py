"""With filters and conversions, git inside gives the files and commits that git outside would."""

import pytest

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


def test_lfs_objects_stay_out_of_reach_if_one_may_be_of_a_hidden_file(box):
    two_versions(box, "lfs")
    box.sh(f"echo {SECRET} > data/.env; git add -f data/.env; git reset -q")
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
