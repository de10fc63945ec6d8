import os

import pytest

from sandboxrun.errors import UsageError
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.landed import expire, landed, locate

from .fixture import picture

START = "mkdir d; echo a > a; echo b > d/b; echo c > d/c"
COMMAND = "echo run > a; rm -r d; mkdir n; echo x > n/x; echo y > n/y"


@pytest.mark.parametrize(
    ("edit", "path"),
    [("echo usr > a", "a"), ("echo user > n/mine", "n/mine"), ("echo user > d", "d"), ("chmod 600 n/x", "n/x")],
)
def test_a_later_edit_stops_an_undo(fixture, edit, path):
    s = fixture(START, COMMAND)
    s.promote()
    s.host(edit)
    users = s.now()
    with pytest.raises(Conflict) as caught:
        s.undo()
    assert [finding.path for finding in caught.value.findings] == [path]
    assert s.now() == users and landed(s.run) == tuple(s.changes)


def test_partial_applies_are_undone_together(fixture):
    s = fixture(START, COMMAND)
    s.promote(s.only("d/b", "n", "n/x"))
    assert s.now().keys() == {"a", "d", "d/c", "n", "n/x"}
    rest = s.only("a", "d", "d/c", "n", "n/y")
    assert s.conflicts(rest) == []
    s.promote(rest)
    assert s.now() == s.end and landed(s.run) == tuple(s.changes)
    s.undo()
    assert s.now() == s.start and s.conflicts() == []
    s.promote()
    assert s.now() == s.end


def test_a_second_apply_never_overwrites_undo_data(fixture):
    s = fixture(START, COMMAND)
    s.promote(s.only("d/b"))
    s.host("echo user > d/b")
    with pytest.raises(UsageError, match="once already"):
        s.promote(overwrite=True)
    assert (s.read("d/b"), s.read(f"{s.run}/undo/d/b")) == ("user\n", "b\n")


def test_undo_needs_no_files_folder(fixture):
    s = fixture(START, COMMAND)
    s.promote()
    remove(s.files)
    s.undo()
    assert s.now() == s.start and picture(s.files) == s.end


def test_undo_restores_special_bits_and_attributes_with_the_present_time(fixture):
    s = fixture(f"{START}; chmod 4755 a; chmod 3775 d; touch -d 2001-01-01 a", COMMAND)
    os.setxattr(f"{s.repo}/d/b", "user.mine", b"1")
    was = os.stat(f"{s.repo}/a")
    s.promote(overwrite=True)
    s.undo()
    now = os.stat(f"{s.repo}/a")
    assert now.st_mode == was.st_mode and now.st_mtime_ns >= was.st_ctime_ns
    assert os.stat(f"{s.repo}/d").st_mode & 0o7777 == 0o3775 and os.getxattr(f"{s.repo}/d/b", "user.mine") == b"1"


def test_nothing_to_undo(fixture):
    with pytest.raises(UsageError, match="nothing from this run"):
        fixture(START, COMMAND).undo()


def test_expiry_keeps_only_deleted_files(fixture):
    s = fixture(START, COMMAND)
    s.promote()
    expire(s.run)
    assert picture(f"{s.run}/undo").keys() == {"d", "d/b", "d/c"} and landed(s.run) == tuple(s.changes)
    with pytest.raises(UsageError, match="expired"):
        s.undo()


def test_both_sides_can_be_read_before_and_after_landing(fixture):
    s = fixture(START, COMMAND)

    def sides(path, is_landed):
        for location in locate(s.site, s.only(path)[0], is_landed):
            if location:
                with Tree(location[0]) as tree:
                    yield tree.read(location[1], 100)

    for is_landed in (False, True):
        found = [list(sides(path, is_landed)) for path in ("a", "d/b", "n/x")]
        assert found == [[b"a\n", b"run\n"], [b"b\n"], [b"x\n"]]
        s.promote()
