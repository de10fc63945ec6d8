"""Runs with the repository and the state folder on NFS. /mnt/there is a second client of the same export."""

import os
import struct
import tempfile
from pathlib import Path

import pytest

from sandboxrun.fs.durable import locked
from sandboxrun.repo.state import open_state
from tests.support.box import NARROW, WIDE, snapshot

WORK = "echo x >> main.go; git commit -qm x main.go; mv bots/old bots/new; ln -s ../main.go bots/link"


def from_there(path):
    return str(path).replace("/mnt/here/", "/mnt/there/")


@pytest.fixture(params=["auto", "landlock", "local state"])
def box(make_box, request):
    box = make_box("--isolation", "landlock") if request.param == "landlock" else make_box()
    if request.param == "local state":
        box.env["SANDBOXRUN_STATE_DIR"] = str(state := Path(tempfile.mkdtemp()))
        box.state = state
    yield box
    assert not [*box.root.rglob(".nfs*"), *box.state.glob("repos/*/runs/*/scratch")]


def test_land_undo_and_apply(box):
    before = snapshot(box.repo)
    assert "warn" not in box.lands(f"test ! -e .env; {WORK}", None).err
    after = snapshot(box.repo)
    assert box.read("bots/new/sub/deep.txt") == "deep\n" and box.sh("git log -1 --format=%s") == "x\n"
    assert box.cli("undo", "last").code == 0 and snapshot(box.repo) == before
    assert box.cli("apply", "last").code == 0 and snapshot(box.repo) == after
    assert [record["event"] for record in box.audit()][-2:] == ["undo", "apply"]
    assert box.cli("audit", "verify").code == 0


def test_refuse_and_apply_a_part(box):
    assert "README.md" in box.stays_out("echo x > README.md; echo x > bots/a").blamed
    assert box.cli("apply", "last", "--only-allowed").code == 0 and box.read("bots/a") == "x\n"
    assert box.cli("drop", "last").code == 0 and not list(box.state.glob("repos/*/runs/*"))


def test_two_runs_at_once_are_merged(box):
    box.sh("seq 9 > list; git add list; git commit -qm list")
    runs = [box.paused(f"sed -i {line}s/$/x/ list", policy=WIDE) for line in (1, 9)]
    for process in runs:
        process.stdin.write("go\n")
        process.stdin.flush()
    assert [box.finish(process).code for process in runs] == [0, 0]
    assert box.read("list").split() == ["1x", *"2345678", "9x"] and box.cli("audit", "verify").code == 0


def test_the_ledger(box):
    assert box.cli("lockdown", "on").code == 0
    box.stays_out("echo x > bots/a", code=123)
    assert box.cli("lockdown", "off").code == 0
    box.lands("echo x > bots/a")


def test_files_that_the_user_has_open(box):
    before = snapshot(box.repo)
    with open(box.repo / "main.go"), open(box.repo / "bots/old/notes.txt"):
        box.lands("echo x >> main.go; rm -r bots/old")
        assert box.cli("undo", "last").code == 0 and box.cli("apply", "last").code == 0
        assert box.cli("drop", "last").code == 0
    assert snapshot(box.repo).keys() == {path for path in before if not path.startswith("bots/old")}


def test_an_acl_that_the_command_sets_does_not_land(make_box):
    acl = struct.pack(">5I4s", 1, 0, 0, 3, 4, b"4242")  # lets that user read and write
    script = (
        f"import os; open('bots/a', 'w'); os.setxattr('bots/a', 'system.nfs4_acl', {acl}); os.chmod('bots/a', 0o660)"
    )
    (box := make_box()).lands(["python3", "-c", script])
    assert b"4242" not in os.getxattr(box.repo / "bots/a", "system.nfs4_acl")
    assert (box.repo / "bots/a").stat().st_mode & 0o777 == 0o660


def test_a_file_that_the_command_deletes_while_it_is_open_does_not_land(box):
    result = box.lands("echo x > bots/a; echo x > bots/gone; sleep 60 < bots/gone & sleep 1; rm bots/gone")
    assert [change["path"] for change in result.report["changes"]] == ["bots/a"]


def test_a_file_that_the_user_deleted_while_it_is_open_stays_hidden(box):
    with open(box.repo / ".env"):
        os.unlink(box.repo / ".env")
        assert "canary" not in box.lands("cat .nfs* || true").out


def test_so_does_one_that_is_deleted_during_the_run(box):
    wait = "n=0; while grep -qs canary .nfs* && [ $((n += 1)) -lt 100 ]; do sleep 0.1; done"
    process = box.paused("true", f"{wait}; cat .nfs* || true")
    with open(box.repo / ".env"):
        os.unlink(box.repo / ".env")
        result = box.finish(process, "go\n")
    assert (result.code, result.out) == (0, ""), result.err


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch])
def test_a_lock_holds_on_other_machines(tmp_path, make):
    open_state(str(tmp_path))
    make(tmp_path / "path")
    with (
        locked(str(tmp_path / "path")),
        pytest.raises(BlockingIOError),
        locked(from_there(tmp_path / "path"), wait=False),
    ):
        pass


def test_another_machine_sees_that_a_run_is_live(make_box):
    box = make_box()
    process = box.paused("echo x > bots/a", policy=NARROW)
    assert "running" in box.cli("runs", env={"SANDBOXRUN_STATE_DIR": from_there(box.state)}).out
    assert box.finish(process, "go\n").code == 0 and box.has("bots/a")
