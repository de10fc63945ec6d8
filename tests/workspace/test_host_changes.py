"""What the host does during a run is never taken for the command's work, and none of the command's is missed."""

import os
import tempfile

import pytest

from tests.support.box import WIDE, snapshot

AROUND_THE_COPY = """
from sandboxrun.workspace import copy
make_copy = copy.make_copy
def disturbed(*arguments, **options):
    assert os.system({before!r}) == 0
    workspace = make_copy(*arguments, **options)
    assert os.system({after!r}) == 0
    return workspace
copy.make_copy = disturbed
"""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("mv bots/old ../away", "mv ../away bots/old"),
        ("rm README.md src/app.py", "git checkout -q ."),
        ("mv bots/old ../away; ln -s ../src bots/old", "rm bots/old; mv ../away bots/old"),
        ("rm main.go; mkdir main.go", "true"),
    ],
)
def test_what_a_copy_missed_is_not_deleted(make_box, before, after):
    box = make_box("--workspace", "copy")
    box.launch_after(AROUND_THE_COPY.format(before=before, after=after))
    assert [change["path"] for change in box.lands("echo x > out", WIDE).report["changes"]] == ["out"]
    assert box.read("bots/old/sub/deep.txt") == "deep\n" and box.has("README.md") and box.has("main.go")


def test_an_edit_of_a_folder_that_was_swapped_during_the_copy_conflicts(make_box):
    box = make_box("--workspace", "copy")
    box.sh("mkdir ../other; echo other > ../other/app.py")
    box.launch_after(AROUND_THE_COPY.format(before="mv src ../src; mv ../other src", after="rm -r src; mv ../src src"))
    box.stays_out("echo x >> src/app.py", WIDE, 122)


def test_a_write_through_mmap_lands_with_the_state_on_tmpfs(each):
    edit = "import mmap; f = open('README.md', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:1] = m[:1].upper()"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        each.env["SANDBOXRUN_STATE_DIR"] = state
        result = each.during(f'python3 -c "{edit}"', "echo mine >> main.go", policy=WIDE)
    assert [change["path"] for change in result.report["changes"]] == ["README.md"]
    assert each.read("README.md") == "Readme\n"


def test_another_repository_at_the_same_path_is_not_overwritten(each):
    each.sh("cp -a . ../other; echo precious > ../other/README.md")
    result = each.during("echo x | tee -a README.md new >&2", "cd ..; mv repo old; mv other repo", policy=WIDE)
    assert result.code == 122 and each.read("README.md") == "precious\n" and not each.has("new")


@pytest.mark.parametrize(("policy", "name"), [("write: {allow: [src/], deny: ['*.lock']}\n", "x.lock"), (WIDE, ".env")])
def test_a_forbidden_file_that_comes_and_goes_in_a_new_folder_refuses(each, policy, name):
    script = f"import os; os.makedirs('src/n/m'); open('src/n/m/{name}', 'w'); os.unlink('src/n/m/{name}')"
    assert f"src/n/m/{name}" in each.stays_out(["python3", "-c", script], policy).blamed


def test_a_new_folder_has_the_mode_and_the_errors_of_a_direct_run(each):
    script = (
        "umask 002; mkdir a; umask 077; mkdir b; mkdir -m 555 c; ! mkdir c/d; ! mkdir a; ! mkdir x/y; stat -c %a a b"
    )
    assert each.lands(script, WIDE).out == "775\n700\n" and not each.has("c/d")


@pytest.mark.parametrize("target", ["src", "README.md", "bots/old/sub/x", "missing/x", "/tmp/x"])
def test_a_rename_that_fails_touches_nothing(box, target):
    script = f"import os\ntry: os.rename('bots/old', '{target}')\nexcept OSError: print('failed')"
    result = box.lands(["python3", "-c", script], "write: {allow: []}\n")
    assert (result.out, result.report["touched"]) == ("failed\n", [])


@pytest.mark.parametrize("moves", [0, 1, 2, 3])
def test_a_kill_during_the_rename_of_a_folder_changes_nothing(box, moves):
    box.write({"bots/old/sub/more.txt": "more\n"})
    before = snapshot(box.repo)
    box.launch_after(f"""
from sandboxrun.workspace import live
move, left = live._move, [{moves}]
def dying(*arguments):
    left[0] or os.kill(os.getpid(), 9)
    move(*arguments)
    left[0] -= 1
live._move = dying
""")
    assert box.run("echo work > work; mv bots/old bots/new", WIDE).code == -9
    box.launch_after("")
    assert box.cli("apply", "last").code == 0
    (box.repo / "work").unlink()
    assert snapshot(box.repo) == before


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file to another group")
def test_a_deep_file_of_another_group_can_be_written(box):
    box.write({f"src/{number}": "" for number in range(1200)})
    os.chown(box.repo / "bots/old/sub/deep.txt", -1, 4242)
    box.lands("echo more >> bots/old/sub/deep.txt")
    assert box.read("bots/old/sub/deep.txt") == "deep\nmore\n"
