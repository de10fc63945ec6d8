"""What lands equals what a direct run would leave, on every workspace."""

import os
import shutil

import pytest

from tests.support.box import WIDE, snapshot


@pytest.mark.parametrize(
    "script",
    [
        "mv bots/old bots/new; mkdir bots/old; echo x > bots/old/only",
        "rm -r bots/old; echo file > bots/old",
        "rm -r bots/old; ln -s ../src bots/old",
        "rm bots/old/notes.txt; mkdir -p bots/old/notes.txt/a; echo x > bots/old/notes.txt/a/b",
        "cp -a bots/old bots/t; echo new > bots/t/notes.txt; rm -r bots/old; mv bots/t bots/old",
        "cp -p main.go bots/t; echo 'package mine' > main.go; touch -r bots/t main.go; rm bots/t",
        "sed -i s/main/other/ main.go; chmod 700 bots/old; chmod 444 bots/old/notes.txt",
        "mkdir -p bots/a/b; echo x > bots/a/b/c; chmod 0 bots/a/b/c bots/a/b",
        "printf x > \"$(printf 'bots/\\377\\376')\"; echo x > 'bots/:(glob)año'; ln bots/old/notes.txt bots/hard",
    ],
)
def test_promotion_equals_a_direct_run(each, script):
    twin = shutil.copytree(each.repo, each.root / "twin", symlinks=True)
    each.sh(script, twin)
    each.lands(script)
    assert snapshot(each.repo) == snapshot(twin)


def test_a_link_may_become_a_folder(each):
    each.sh("ln -s ../src bots/l")
    each.lands("rm bots/l; mkdir bots/l; echo x > bots/l/app.py")
    assert (each.read("bots/l/app.py"), each.read("src/app.py")) == ("x\n", "print(1)\n")


def test_reading_and_touching_change_nothing(each):
    result = each.stays_out("touch README.md; cat src/* <> src/app.py; git status -s", code=0)
    assert result.report["outcome"] == "unchanged"


def test_uncommitted_and_untracked_files_are_there(each):
    each.write({"README.md": "edited\n", "dist/x": "built\n"})
    assert each.lands("cat README.md dist/x; git status -s").out == "edited\nbuilt\n M README.md\n"


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("echo x > src/t; rm src/t", "src/t"),
        ("mkdir src/d; rmdir src/d", "src/d"),
        ("cp README.md ~/r; echo x >> README.md; cat ~/r > README.md", "README.md"),
        ("chmod +x src/app.py; chmod -x src/app.py", "src/app.py"),
        ("mv README.md bots/r; mv bots/r README.md", "README.md"),
        ("ln -s ../src bots/l; echo x > bots/l/t; rm bots/l/t bots/l", "src/t"),
        ("mkdir bots/n; sleep 0.5; echo x > bots/n/.env; rm -r bots/n", "bots/n/.env"),
        ("chmod 711 .", "."),
        ("echo x > bots/old/.env; rm bots/old/.env", "bots/old/.env"),
    ],
)
def test_a_touch_that_was_undone_still_refuses(each, script, path):
    assert path in each.stays_out(f"echo x > bots/fine; {script}").blamed


def test_a_forbidden_touch_is_shown_while_the_command_runs(each):
    process = each.paused("sed -i s/a/b/ main.go; echo x > src/new")
    assert "src/new" in process.stderr.readline()
    assert each.finish(process, "go\n").blamed == {"src/new": "write.allow"}


def test_a_virtualenv_that_comes_and_goes_is_litter(each):
    each.lands("mkdir -p v/bin; touch v/pyvenv.cfg v/bin/python; rm -r v")


def test_setuid_bits_and_attributes_never_land(each):
    attribute = "python3 -c \"import os; os.setxattr('bots/a', 'user.x', b'1')\""
    each.lands(f"echo x > bots/a; {attribute} || true; chmod 6755 bots/a")
    assert (each.repo / "bots/a").stat().st_mode & 0o7777 == 0o755 and not os.listxattr(each.repo / "bots/a")


def test_ignored_files_are_reported_and_stay_out(each):
    result = each.lands("mkdir dist; echo x > dist/a; echo x > src/b.log; echo x > bots/a")
    assert result.report["discarded"] == ["dist", "src/b.log"] and not each.has("dist")


def test_the_run_cannot_ignore_its_way_out_of_a_refusal(each):
    assert (
        "src/new" in each.stays_out("echo new >> .gitignore; echo x > src/new", "write: {allow: [.gitignore]}\n").blamed
    )


def test_a_nested_repository_survives_the_deletion_of_its_folder(each):
    each.sh("git init -q bots/old")
    each.lands("rm -rf bots/old")
    assert each.has("bots/old/.git/HEAD") and not each.has("bots/old/notes.txt")


def test_the_active_policy_and_the_hooks_folder_are_guarded(box):
    box.write({"p.yaml": "version: 1\n" + WIDE})
    box.sh("git config core.hooksPath tools/hooks")
    assert box.stays_out("echo >> p.yaml", "p.yaml").blamed == {"p.yaml": "builtin.policy"}
    box.stays_out("mkdir -p tools/hooks; echo x > tools/hooks/pre-commit", "p.yaml", 121)


@pytest.mark.parametrize(
    "script",
    [
        "truncate -s 1T bots/huge",
        "cd bots; python3 -c \"import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\"",
        "cd bots; python3 -c \"import os\nfor _ in range(30): os.mkdir('d' * 250); os.chdir('d' * 250)\"",
    ],
)
def test_output_past_a_limit_is_refused(each, script):
    assert set(each.stays_out(script).blamed.values()) == {"builtin.limit"}


def test_an_awkward_repository_works(each):
    each.sh("truncate -s 1T huge; mkfifo pipe; mkdir shut; echo x > shut/a; echo x > sealed; chmod 0 shut sealed")
    each.sh(
        "mkdir deep; cd deep; python3 -c \"import os\nfor _ in range(30): os.mkdir('d' * 250); os.chdir('d' * 250)\""
    )
    result = each.lands("test ! -e pipe; echo x > bots/a")
    assert [change["path"] for change in result.report["changes"]] == ["bots/a"]


@pytest.mark.parametrize("prepare", ["true", "git init -q"])
def test_an_empty_folder_or_repository_works(each, prepare):
    (folder := each.root / "a,b:c d").mkdir()
    each.sh(prepare, folder)
    each.lands("echo x > a", None, cwd=folder)
    assert (folder / "a").read_text() == "x\n"
