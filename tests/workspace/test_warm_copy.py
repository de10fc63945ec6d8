"""The copy that one run leaves for the next holds the repository as it is now, and nothing else."""

import marshal
import mmap

import pytest

from sandboxrun.fs.tree import remove
from tests.support.box import NARROW, SECRET, WIDE, snapshot

LIST = """
import os
for folder, subfolders, names in os.walk("."):
    subfolders[:] = sorted(set(subfolders) - {".git"})
    for path in [folder, *(f"{folder}/{name}" for name in sorted(names))]:
        is_file, status = os.path.isfile(path) and not os.path.islink(path), os.lstat(path)
        attributes = os.listxattr(path, follow_symlinks=False)
        content = is_file and (open(path).read(), status.st_nlink, status.st_mtime_ns)
        print(path, oct(status.st_mode), attributes, content)
"""


@pytest.fixture
def copied(make_box):
    box = make_box("--workspace", "copy")
    box.lands("true")
    assert warm_files(box)
    return box


def warm_files(box):
    return next(box.state.glob("repos/*/warm-copy/files"), None)


def assert_like_a_new_copy(box, policy=NARROW):
    assert warm_files(box)
    warm = box.lands(["python3", "-c", LIST], policy)
    remove(str(warm_files(box).parent))
    assert warm.report["outcome"] == "unchanged" and warm.out == box.lands(["python3", "-c", LIST], policy).out


@pytest.mark.parametrize("isolation", ["bwrap", "landlock"])
def test_a_file_that_nobody_has_changed_is_not_copied_again(copied, isolation):
    copied.flags += ["--isolation", isolation]
    before = (warm_files(copied) / "bots/old/notes.txt").stat().st_ino
    with open(warm_files(copied) / "bots/old/notes.txt"):  # so that its inode is not used again
        copied.sh("echo more >> src/app.py; echo new > bots/old/new")
        assert copied.lands("echo x > bots/old/a; stat -c %i bots/old/notes.txt").out == f"{before}\n"
    assert_like_a_new_copy(copied)


@pytest.mark.parametrize(
    "script",
    [
        "echo planted >> src/app.py; touch -r README.md src/app.py; mkdir dist; echo planted > dist/a",
        "mkdir bots/old/__pycache__; echo planted > bots/old/__pycache__/a; echo planted > .git/planted",
        "touch -d @5 bots/old/notes.txt; chmod 600 main.go; chmod 500 bots/old/sub",
        "mv bots/old t; mv src bots/old; mv t src",
        "mv bots/old away; ln -s ../src bots/old",
        "rm -r bots; ln main.go linked",
        "python3 -c \"import os; [os.setxattr(p, 'user.planted', b'') for p in ('src', 'main.go')]\" || true",
    ],
)
def test_nothing_of_a_run_survives(copied, script):
    copied.run(f"{script}; exit 1", WIDE + "hide: [/vault/]\n")
    assert "planted" not in str(snapshot(warm_files(copied)))
    assert_like_a_new_copy(copied)


@pytest.mark.parametrize(
    "script",
    [
        "cp -p src/app.py ../a; echo 'print(2)' > src/app.py; touch -r ../a src/app.py",
        "mv bots/old t; mv src bots/old; mv t src",
        "rm -r bots/old main.go; echo file > bots/old; mkdir main.go; ln -s README.md link",
        "chmod 555 src; chmod 700 main.go",
        "rm ../state/repos/*/warm-copy/files/bots/old/sub/deep.txt",
    ],
)
def test_what_changed_between_two_runs_shows(copied, script):
    copied.sh(script)
    assert_like_a_new_copy(copied)


def test_no_secret_stays_in_it(copied):
    copied.write({"src/key.pem": "public\n"})
    assert SECRET in copied.lands("cat .env vault/roles.yaml src/key.pem", WIDE + "reveal: [.env]\n").out
    assert not (warm_files(copied) / ".env").exists()
    copied.write({"src/key.pem": f"-----BEGIN PRIVATE KEY-----\n{SECRET * 9}\n-----END PRIVATE KEY-----\n"})
    assert copied.lands("grep -r canary- . || true").out == ""
    assert SECRET not in str(snapshot(warm_files(copied)))


def test_one_run_has_it_at_a_time_and_a_crash_leaves_none(copied):
    first = copied.paused("echo first > bots/a")
    assert not warm_files(copied) and copied.lands("test ! -e bots/a; echo second > bots/b")
    second = copied.paused("echo third > bots/c")
    second.kill()
    second.communicate()
    assert not warm_files(copied) and copied.finish(first, "go\n").code == 0
    assert_like_a_new_copy(copied)


def test_a_kept_run_outlives_it(copied):
    run = copied.stays_out("echo x >> bots/old/notes.txt; rm main.go; exit 1", code=1).report["run"]
    assert copied.cli("gc").code == 0 and not warm_files(copied)
    assert copied.cli("apply", run).code == 0
    assert copied.read("bots/old/notes.txt") == "old\nx\n" and not copied.has("main.go") and copied.has("README.md")


def test_a_write_through_mmap_to_a_page_that_was_written_before_shows(copied):
    with open(copied.repo / "main.go", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"1"
        copied.lands("true")
        mapped[1:2] = b"2"
    assert copied.lands("cat main.go").out == "12ckage main\n"


def test_a_clock_that_was_set_back_deletes_nothing(copied):
    copied.stays_out("rm -r src")
    key, versions, ready = marshal.loads((record := warm_files(copied).with_name("versions")).read_bytes())
    record.write_bytes(marshal.dumps((key, versions, ready + 60 * 10**9)))
    assert copied.lands("true", WIDE).report["outcome"] == "unchanged"


@pytest.mark.parametrize("code", [0, 1])
def test_a_folder_that_comes_back_after_a_landing_is_the_commands_work(copied, code):
    before = snapshot(copied.repo)
    replace = "mv bots/old bots/bak; cp -r bots/bak bots/old; echo broken > bots/old/sub/deep.txt; rm bots/old/n*"
    process = copied.paused(replace, f"rm -r bots/old; mv bots/bak bots/old; exit {code}")
    assert copied.cli("apply", "last").code == 0 and copied.has("bots/bak")
    assert copied.finish(process, "go\n").code == code
    assert not code or copied.cli("apply", "last").code == 0
    assert snapshot(copied.repo) == before


def test_the_target_of_a_revealed_link_does_not_stay(copied):
    copied.sh(f"echo {SECRET} > src/real; ln -s src/real .env.local")
    assert SECRET in copied.lands("cat .env.local", NARROW + "reveal: [.env.local]\n").out
    assert SECRET not in str(snapshot(warm_files(copied)))
