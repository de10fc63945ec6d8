"""The history inside follows the host's objects, whatever has happened to them or to our cache."""

import subprocess
import tempfile
from contextlib import nullcontext

import pytest

from tests.support.box import SECRET, WIDE

SECOND = "echo 2 >> main.go; git commit -qam second; "
EVERY_OBJECT = "git cat-file --batch-all-objects --batch"
PURGE = "git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now"
TREELESS = (
    "git config uploadpack.allowFilter true; git clone -q --filter=tree:0 file://$PWD ../c; mv .git ../whole;"
    "mv ../c/.git .; git remote set-url origin file://$PWD/../whole"
)


def count_commits(box):
    return int(box.lands("git status -s >&2; git rev-list --count HEAD", WIDE).out)


def test_a_treeless_clone_keeps_its_history_and_can_commit(box):
    box.sh(SECOND + TREELESS)
    assert count_commits(box) == 2
    assert len(box.lands(SECOND + "true", WIDE + "git: commits\n").report["commits"]) == 1


def test_a_secret_that_a_treeless_clone_fetches_later_stays_hidden(box):
    box.sh("git add -f .env; git commit -qm oops; git rm -q --cached .env; git commit -qm fix;" + TREELESS)
    assert count_commits(box) == 3
    assert SECRET in box.sh("git show HEAD~:.env")
    assert SECRET not in box.lands(EVERY_OBJECT, WIDE).out


def test_an_index_without_its_pack_is_passed_over(box):
    box.sh(f"git gc -q; cp .git/objects/pack/*.idx .git/objects/pack/pack-{'0' * 40}.idx")
    assert count_commits(box) == 1


@pytest.mark.parametrize("name", ["*.pack", "*.idx", "seen.db", "view.json"])
@pytest.mark.parametrize("damage", ["truncate -s 20", "rm"])
def test_a_damaged_cache_heals(box, name, damage):
    assert count_commits(box) == 1
    files = f"find {box.state}/repos/*/git -name '{name}'"
    box.sh(f"chmod u+w $({files}); {damage} $({files})")
    assert count_commits(box) == 1
    box.sh(SECOND)
    assert count_commits(box) == 2


@pytest.mark.parametrize("has_secret", [False, True])
def test_what_the_user_purged_is_gone_inside(box, has_secret):
    box.sh("git add -f .env; git commit -qm env;" * has_secret + "echo purged > a; git add a; git commit -qm oops")
    assert "purged" in box.lands(EVERY_OBJECT, WIDE).out
    box.sh(PURGE)
    assert "purged" not in box.lands(EVERY_OBJECT, WIDE).out


def test_another_repository_at_the_same_path_shows_none_of_the_old_objects(box):
    assert "readme" in box.lands(EVERY_OBJECT, WIDE).out
    box.sh("rm -rf .git README.md; git init -q; git add main.go; git commit -qm other")
    assert "readme" not in box.lands(EVERY_OBJECT, WIDE).out


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_gc_on_the_host_disturbs_no_start(box, is_elsewhere):
    script = "until test -e ../stop; do date +%N > .git/n; git commit -q --allow-empty -F .git/n; git gc -q; done"
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") if is_elsewhere else nullcontext(str(box.state)) as state,
        subprocess.Popen(["sh", "-c", script], cwd=box.repo, env=box.env),
    ):
        box.env["SANDBOXRUN_STATE_DIR"] = state
        try:
            for _ in range(8):
                assert box.lands("git log --format=%s", WIDE).out.endswith("start\n")
        finally:
            (box.root / "stop").touch()
