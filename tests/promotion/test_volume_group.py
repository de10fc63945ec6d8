"""Kubernetes' fsGroup gives a group access to every path of a volume whenever it is mounted. That is nobody's edit."""

import os
import stat
from pathlib import Path

import pytest

from tests.support.box import WIDE, snapshot

from .faults import killed_before_commit

WORK = "echo x >> main.go; chmod +x src/app.py; rm -r bots/old; mkdir new; echo x > new/a; ln -s a new/link"


def mount_again(*tops):
    """Do what the kubelet does."""
    group = 4242 if os.geteuid() == 0 else os.getegid()
    for path in (path for top in tops for path in (top, *top.rglob("*"))):
        os.lchown(path, -1, group)
        if not stat.S_ISLNK(mode := path.lstat().st_mode):
            path.chmod(mode | (0o2770 if stat.S_ISDIR(mode) else 0o660))


def mounted(box):
    mount_again(box.repo, box.state)
    return snapshot(box.repo)


@pytest.fixture
def box(make_box):
    box = make_box("--workspace", "copy")
    box.state.mkdir()
    return box


def test_a_run_is_applied_and_undone_in_later_pods(box):
    mounted(box)
    box.write({"bots/old/large": bytes(5 << 20)})  # too large to merge, and made since the last mount
    assert box.run(WORK, WIDE, ["--review"]).code == 121
    old, states = mounted(box), []
    for action in ("apply", "undo", "apply"):
        assert (result := box.cli(action, "last")).code == 0, result.err
        states.append(mounted(box))
    assert states[1] == old != states[0] == states[2]


def test_a_landed_run_is_undone_and_applied_in_later_pods(box):
    mounted(box)
    box.write({"bots/old/large": bytes(5 << 20)})
    box.lands(WORK, WIDE)
    new = mounted(box)
    for action in ("undo", "apply"):
        assert (result := box.cli(action, "last")).code == 0, result.err
        now = mounted(box)
    assert now == new


@pytest.mark.parametrize(("edit", "is_volume"), [("chmod o-r new/a", True), ("chmod g+w new/a", False)])
def test_another_change_of_mode_is_still_a_conflict(box, edit, is_volume):
    box.lands("mkdir new; echo x > new/a", WIDE)
    if is_volume:
        mounted(box)
    box.sh(edit)
    assert box.cli("undo", "last").code == 122


def test_a_pod_that_was_killed_is_rolled_back_by_the_next(fixture, homes):
    s = fixture("echo a > a; echo g > gone; mkdir d", "echo run > a; rm gone; mkdir new; echo x > new/x; chmod 700 d")
    killed_before_commit(s.promote)
    mount_again(*map(Path, homes))
    assert not s.recover().spared
    assert s.now().keys() == s.start.keys() and s.read("a") == "a\n" and os.stat(f"{s.repo}/d").st_mode & 0o005
    mount_again(*map(Path, homes))
    s.promote()
    assert s.read("a") == "run\n"
