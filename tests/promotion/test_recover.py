import os

import pytest

from sandboxrun.errors import HostError
from sandboxrun.fs.tree import remove
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.promotion.landed import landed
from sandboxrun.promotion.recover import Recovery

from .faults import intercepted, killed_at, killed_before_commit
from .fixture import picture

START = "echo a > a; echo b > b; echo g > gone"
COMMAND = "echo run > a; echo run > b; rm gone; mkdir new; echo x > new/x; echo y > new/y"


@pytest.fixture
def crashed(fixture):
    s = fixture(START, COMMAND)
    killed_before_commit(s.promote)
    return s


def test_nothing_to_recover(fixture):
    s = fixture(START, COMMAND)
    assert not needs_recovery(s.state) and s.recover() is None


def test_no_promotion_starts_before_recovery(crashed):
    with pytest.raises(HostError, match="awaits recovery"):
        crashed.promote()
    assert crashed.recover() == Recovery(crashed.run, undoing=False, finished=False)


@pytest.mark.parametrize(
    ("edit", "path", "original"),
    [
        ("echo user >> a", "a", "a\n"),
        ("echo user > tmp; mv tmp a", "a", "a\n"),
        ("rm a", "a", "a\n"),
        ("echo user > gone", "gone", "g\n"),
    ],
)
def test_an_edit_since_the_crash_is_spared_and_the_original_kept(crashed, edit, path, original):
    crashed.host(edit)
    edited = crashed.now().get(path)
    recovery = crashed.recover()
    assert recovery.spared == (path,)
    assert crashed.now() == {name: entry for name, entry in (crashed.start | {path: edited}).items() if entry}
    assert crashed.read(f"{recovery.originals}/{path}") == original


@pytest.mark.parametrize("path", ["new/x", "new/mine"])
def test_only_the_edited_part_of_a_new_folder_stays(crashed, path):
    crashed.host(f"echo user > {path}")
    assert crashed.recover().spared == (path,)
    assert crashed.now().keys() == {*crashed.start, "new", path} and crashed.read(path) == "user\n"
    assert crashed.read(f"{crashed.files}/new/y") == "y\n"


def test_sparing_survives_a_second_crash(fixture):
    for number in range(1000):
        s = fixture(START, COMMAND)
        killed_before_commit(s.promote)
        s.host("echo user >> a; echo user > new/mine")
        killed = killed_at(number, s.recover)
        s.recover()
        assert s.now().keys() == {*s.start, "new", "new/mine"}
        assert (s.read("a"), s.read("b"), s.read(f"{s.files}/new/y")) == ("run\nuser\n", "b\n", "y\n")
        assert s.start["a"] in picture(f"{s.run}/spared").values()
        if not killed:
            break


def test_a_journal_without_its_run_is_not_guessed_at(crashed):
    remove(crashed.run)
    with pytest.raises(HostError, match="is gone"):
        crashed.recover()
    assert crashed.read("a") == "run\n"


def steps(s):
    """The syncs and renames of a promotion, with the paths that they act on."""
    seen = []

    def hook(name, arguments):
        if name in ("fsync", "syncfs"):
            seen.append((name, os.readlink(f"/proc/self/fd/{arguments[0]}")))
        elif name == "rename":
            seen.append((name, arguments[1]))
        elif name == "renameat2":
            seen.append(("rename", f"{os.readlink(f'/proc/self/fd/{arguments[2]}')}/{arguments[3].decode()}"))

    with intercepted(hook):
        s.promote(record=lambda: seen.append(("record", "")))
    return seen


def test_each_step_is_durable_before_the_next_depends_on_it(fixture):
    s = fixture("mkdir d; echo a > d/a", "echo new > d/a")
    seen = steps(s)
    journal = max(index for index, step in enumerate(seen) if step == ("rename", f"{s.state}/journal.json"))
    swap, record = seen.index(("rename", f"{s.repo}/d/a")), seen.index(("record", ""))
    assert any(path == f"{s.files}/d/a" or path.endswith("/0") for _, path in seen[:journal])  # the new content
    assert seen[journal - 1][1].startswith(f"{s.state}/journal.json.")
    assert seen[journal + 1 : swap] == [("fsync", s.state)]
    assert {("fsync", path) for path in (f"{s.repo}/d", f"{s.run}/undo/d", f"{s.run}/undo")} <= set(seen[swap:record])
    assert seen[record + 1][1].startswith(f"{s.run}/landed.json.")
    assert seen[record + 2 : record + 4] == [("rename", f"{s.run}/landed.json"), ("fsync", s.run)]
    assert "syncfs" not in dict(seen)


def test_a_large_new_folder_is_synced_at_once_and_lands_by_one_rename(fixture):
    s = fixture(":", "mkdir new; for n in $(seq 200); do echo $n > new/$n; done")
    seen = steps(s)
    assert [path for name, path in seen if name == "rename" and path.startswith(s.repo)] == [f"{s.repo}/new"]
    names = [name for name, _ in seen]
    assert names.index("syncfs") < seen.index(("rename", f"{s.repo}/new")) and names.count("fsync") < 15
    assert len(landed(s.run)) == 201
