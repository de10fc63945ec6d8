import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.box import SECRET, WIDE, snapshot


def held(box, script, policy=WIDE):
    return box.stays_out(script, policy, 121, flags=["--review"]).report["run"]


def statuses(box):
    return [run["status"] for run in box.cli("runs", "--json").json]


def test_a_run_goes_in_and_out_as_often_as_asked(each):
    before = snapshot(each.repo)
    run = held(each, "rm -r bots/old; echo x >> README.md; mkdir -p a/b; echo x > a/b/c")
    for _ in range(2):
        assert each.cli("apply", run[:5]).code == 0 and each.has("a/b/c") and statuses(each) == ["promoted"]
        assert each.cli("undo", "last").code == 0 and snapshot(each.repo) == before
    assert [record["event"] for record in each.audit()] == ["run", "apply", "undo", "apply", "undo"]
    assert each.cli("drop", run).code == 0 and statuses(each) == []


def test_a_run_applied_later_conflicts_only_with_a_real_edit(each):
    held(each, "echo x >> README.md; echo x >> main.go")
    each.sh(
        "cp README.md t; mv t README.md; touch -r main.go t; echo 'package mine' > main.go; touch -r t main.go; rm t"
    )
    before = snapshot(each.repo)
    result = each.cli("apply", "last", "--json")
    assert result.code == 122 and [f["path"] for f in json.loads(result.out)["findings"]] == ["main.go"]
    assert each.cli("apply", "last", "--overwrite").code == 0 and each.read("main.go") == "package main\nx\n"
    assert each.cli("undo", "last").code == 0 and snapshot(each.repo) == before


@pytest.mark.parametrize(
    ("inside", "meanwhile", "code"),
    [
        ("echo x > bots/old/new", "mv bots/old bots/moved; mkdir bots/old", 122),
        ("echo x > bots/old/new", "mv bots/old bots/moved; ln -s ../src bots/old", 122),
        ("rm -r bots/old", "echo mine > bots/old/sub/new", 122),
        ("echo x >> bots/old/notes.txt", "rm bots/old/notes.txt; mkdir bots/old/notes.txt", 122),
        ("echo x > bots/old/notes.txt", "echo x > bots/old/notes.txt", 0),
        ("echo x > bots/a", "rm -r src; chmod 700 bots/old; echo mine > bots/old/notes.txt", 0),
    ],
)
def test_what_the_host_does_meanwhile_stays(each, inside, meanwhile, code):
    result = each.during(inside, f"{meanwhile}; cp -a . ../after")
    assert result.code == code
    assert snapshot(each.root / "after").items() <= snapshot(each.repo).items()
    assert code == 0 or snapshot(each.root / "after") == snapshot(each.repo)


def test_overwrite_never_removes_a_hidden_file(box):
    held(box, "rm -r bots/old")
    box.write({"bots/old/.env": SECRET})
    assert box.cli("apply", "last", "--overwrite").code == 0
    assert os.listdir(box.repo / "bots/old") == [".env"]


def test_parts_land_one_by_one_and_a_discarded_one_can_be_fetched(each):
    before = snapshot(each.repo)
    held(each, "mkdir -p a/b dist; echo x | tee a/b/c a/d a/e.log dist/out")
    assert each.cli("apply", "last", "--only", "a/b").code == 0 and not each.has("a/d")
    assert statuses(each) == ["partly applied"]
    assert each.cli("apply", "last", "--only", "a", "--only", "dist/").code == 0
    assert each.has("a/d") and each.has("dist/out") and not each.has("a/e.log")
    assert each.cli("apply", "last", "--only", "nowhere").code == 125
    assert each.cli("undo", "last").code == 0 and snapshot(each.repo) == before


def test_no_flag_lands_a_refused_path(box):
    box.stays_out("mkdir dist bots/n; echo x | tee README.md dist/a bots/n/.env bots/a; echo > src/t; rm src/t")
    for flags in ([], ["--overwrite"], ["--only", "README.md"], ["--only", "dist"], ["--only", "bots"]):
        assert box.cli("apply", "last", *flags).code == 120
    assert box.cli("apply", "last", "--only-allowed").code == 0
    assert box.has("bots/a") and not box.has("bots/n") and box.read("README.md") == "readme\n"
    assert box.cli("apply", "last", "--policy", box.policy(WIDE), "--only", "README.md").code == 0


def test_a_kept_file_that_was_altered_does_not_land(box):
    held(box, "echo good > a")
    next(box.state.glob("repos/*/runs/*/files/a")).write_text("evil\n")
    assert box.cli("apply", "last").code == 125 and not box.has("a")


def test_the_work_of_a_killed_sandboxrun_is_listed_and_can_land(each):
    process = each.paused("echo x > bots/a; rm bots/old/notes.txt")
    assert statuses(each) == ["running"] and each.cli("drop", "last").code == 125
    process.kill()
    process.communicate()
    assert statuses(each) == ["interrupted"]
    assert each.cli("apply", "last").code == 0 and each.has("bots/a") and not each.has("bots/old/notes.txt")


def test_the_next_command_recovers_from_a_crash_and_says_so(box):
    before, launcher = snapshot(box.repo), box.launcher
    crash = "import os; from sandboxrun.audit import chain; chain.append = lambda *_: os._exit(9)"
    box.launcher = [sys.executable, "-I", "-c", f"{crash}; import sandboxrun.__main__"]
    assert box.run("echo x > bots/a; rm -r bots/old").code == 9 and box.has("bots/a")
    box.launcher = launcher
    assert "recovered" in box.cli("runs").err and snapshot(box.repo) == before
    assert box.cli("apply", "last").code == 0 and box.has("bots/a")


def test_twenty_runs_at_once_lose_no_write(box):
    policy = box.policy(WIDE)
    scripts = [f"mkdir -p new; echo {n} > new/{n}" + f"; echo {n} >> README.md" * (n % 2) for n in range(20)]
    processes = [box.start(["--policy", policy, "--", "sh", "-ec", script]) for script in scripts]
    codes = [box.finish(process).code for process in processes]
    assert set(codes[::2]) == {0} and set(codes) <= {0, 122}
    assert {int(name) for name in os.listdir(box.repo / "new")} == {n for n in range(20) if codes[n] == 0}
    assert sorted(map(int, box.read("README.md").split()[1:])) == [n for n in range(1, 20, 2) if codes[n] == 0]
    assert statuses(box).count("conflict") == codes.count(122)


def test_gc_frees_undo_data_but_no_only_copy(box):
    box.lands("echo new > README.md; rm main.go", WIDE)
    promoted = box.cli("show", "--json").json["run"]
    held(box, "echo waiting > a")
    assert box.cli("gc", "--json").json["expired"] == []
    assert box.cli("gc", "--older-than", "0s", "--json").json["expired"] == [promoted]
    assert [path.name for path in box.state.glob("repos/*/runs/*/undo/*")] == ["main.go"]
    assert box.cli("undo", promoted).code == 125 and box.cli("apply", "last").code == 0


def test_old_undo_data_expires_by_itself(box):
    box.lands("echo one > README.md", WIDE)
    for path in (*box.state.glob("repos/*/runs/*/landed.json"), *box.state.glob("repos/*/swept")):
        os.utime(path, (time.time() - 15 * 86400,) * 2)
    box.lands("echo two > README.md", WIDE)
    assert [path.read_text() for path in box.state.glob("repos/*/runs/*/undo/*")] == ["one\n"]


def test_a_run_that_changed_nothing_leaves_only_its_record(each):
    each.lands("mkdir __pycache__; echo x > __pycache__/a; git status")
    assert {path.name for path in each.state.glob("repos/*/runs/*/**/*") if path.is_file()} == {
        "start.json",
        "report.json",
    }


def test_the_diff_is_a_patch_that_git_applies(each):
    each.write({"long": "".join(f"{n % 7}\n" for n in range(200)), "blob": b"\0" * 99, "bare": "no newline"})
    script = (
        "sed -i '50d;150s/$/x/' long; printf '\\0\\1' >> blob; printf ' at all' >> bare; chmod +x main.go; touch empty;"
        "rm -r bots/old README.md; ln -s main.go README.md; echo '* -diff' > .gitattributes;"
        "head -c 5000 /dev/urandom > noise; printf 'a\\r\\n' > 'sp ace'; echo x > \"$(printf 'a\\377\"b')\""
    )
    held(each, script)
    each.sh("cp -a . ../twin")

    def patch():
        return subprocess.check_output([*each.launcher, "diff", "last"], cwd=each.repo, env=each.env)

    before_landing = patch()
    subprocess.run(["git", "apply"], input=before_landing, cwd=each.root / "twin", env=each.env, check=True)
    assert each.cli("apply", "last").code == 0
    assert snapshot(each.root / "twin") | {"bots": 0} == snapshot(each.repo) | {"bots": 0}
    assert patch() == before_landing
    assert {"path": "long", "added": 1, "removed": 2} in each.cli("diff", "--json").json


def test_the_diff_never_shows_a_hidden_file(box):
    box.stays_out("echo x > .env; mkdir vault; echo x > vault/roles.yaml")
    assert SECRET not in box.cli("diff", "last").out


@pytest.mark.parametrize(
    "arguments", [["show", "nothing"], ["undo", "last"], ["claude"], ["apply"], ["gc", "--max-size", "x"]]
)
def test_bad_usage_of_a_command_is_one_line_and_a_hint(box, arguments):
    result = box.cli(*arguments)
    assert result.code == 125 and len(result.err.splitlines()) == 2


def test_diff_works_beside_a_repository_file_that_could_not_narrow_the_run(box):
    box.write({".sandboxrun.yaml": "version: 1\ncommands: {deny: [git push]}\nhide: [main.go]\n"})
    box.lands("echo new > bots/a; echo more >> main.go", "write: {allow: ['**']}\naudit: {programs: false}\n")
    result = box.cli("diff")
    assert "+new" in result.out and "main.go" not in result.out
