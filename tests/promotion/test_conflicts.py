import pytest
from msgspec.structs import replace

from sandboxrun.promotion.conflicts import Conflict

from .faults import intercepted
from .fixture import entries

START = "mkdir -p d/e other; echo a > a; echo b > d/b; echo c > d/e/c"
CASES = {
    "edited": ("echo run > a", "echo user > a", ["a"]),
    "edited to the same size": ("echo run > a", "echo u > a", ["a"]),
    "mode changed": ("echo run > a", "chmod 600 a", ["a"]),
    "created": ("echo run > n", "echo user > n", ["n"]),
    "deleted": ("echo run > a", "rm a", ["a"]),
    "retyped": ("echo run > a", "rm a; mkdir a; echo x > a/x", ["a"]),
    "made a fifo": ("echo run > a", "rm a; mkfifo a", ["a"]),
    "edited in a deleted folder": ("rm -r d", "echo user > d/e/c", ["d/e/c"]),
    "new in a deleted folder": ("rm -r d", "mkdir d/e/n; echo user > d/e/n/x; echo user > d/m", ["d/m", "d/e/n"]),
    "file where a folder is added": ("mkdir n; echo x > n/x", "echo user > n", ["n"]),
    "folder mode": ("chmod 700 d", "chmod 750 d", ["d"]),
    "parent gone": ("echo run > d/e/n; echo run > d/e/o", "rm -r d", ["d/e/n", "d/e/o"]),
    "parent is a link": ("echo run > d/n; echo run > d/b", "rm -r d; ln -s other d", ["d/b", "d/n"]),
    "parent is a file": ("echo run > d/e/n", "rm -r d; echo user > d", ["d/e/n"]),
}


def paths(findings):
    assert {(finding.rule, finding.action) for finding in findings} <= {("builtin.conflict", "refuse")}
    return [finding.path for finding in findings]


@pytest.mark.parametrize(("command", "meanwhile", "expected"), CASES.values(), ids=CASES)
def test_a_conflict_stops_all_and_overwriting_it_can_be_undone(fixture, command, meanwhile, expected):
    s = fixture(START, f"echo z > z; {command}")
    s.host(meanwhile)
    users = s.now()
    assert paths(s.conflicts()) == expected
    with pytest.raises(Conflict) as caught:
        s.promote()
    assert paths(caught.value.findings) == expected and caught.value.exit_code == 122 and s.now() == users
    s.promote(overwrite=True)
    now = s.now()
    assert all(now.get(change.path) == s.end.get(change.path) for change in s.changes)
    assert not any(path.startswith("other/") for path in now)
    s.undo()
    assert s.now() == users
    assert paths(s.conflicts()) == expected


@pytest.mark.parametrize(
    ("command", "meanwhile"),
    [
        ("echo run > d/b", "echo user > a; echo user > d/mine"),
        ("echo same > a", "echo same > a"),
        ("rm -r d", "rm -r d/e"),
        ("mkdir n; echo x > n/x", "mkdir -m 700 n; echo user > n/y"),
    ],
)
def test_no_conflict_and_undo_leaves_the_users_part(fixture, command, meanwhile):
    s = fixture(START, command)
    s.host(meanwhile)
    users = s.now()
    assert s.conflicts() == []
    s.promote()
    assert all((change.path in s.now()) == bool(change.after) for change in s.changes)
    s.undo()
    assert s.now() == users


def test_a_file_saved_again_unchanged_is_known_by_its_digest(fixture):
    s = fixture(START, "echo run > a")
    kept = [replace(s.changes[0], before=entries(s.repo)["a"])]
    s.host("cp a tmp; mv tmp a")
    assert paths(s.conflicts()) == ["a"]
    assert s.conflicts(kept) == []


def test_stale_is_a_conflict_unless_both_sides_agree(fixture):
    s = fixture(START, "echo run > a")
    stale = [replace(s.changes[0], stale=True)]
    assert paths(s.conflicts(stale)) == ["a"]
    s.host("echo run > a")
    assert s.conflicts(stale) == []


@pytest.mark.parametrize(
    ("edit", "path"),
    [
        ("echo user >> a", "a"),
        ("echo user > tmp; mv tmp a", "a"),
        ("rm a", "a"),
        ("echo user > n", "n"),
        ("echo user > d/e/c", "d/e/c"),
        ("echo user > d/e/new", "d/e/new"),
    ],
)
def test_an_edit_just_before_the_rename_is_not_lost(fixture, edit, path):
    s = fixture(START, "echo run > a; rm -r d; echo run > n")
    users = {}

    def hook(name, arguments):
        if name == "renameat2" and not users:
            s.host(edit)
            users.update({key: entry for key, entry in s.now().items() if not key.startswith(".sandboxrun-")})

    with intercepted(hook), pytest.raises(Conflict) as caught:
        s.promote()
    assert paths(caught.value.findings) == [path] and s.now() == users
    assert paths(s.conflicts()) == [path]
    s.promote(overwrite=True)
    assert s.now() == s.end
