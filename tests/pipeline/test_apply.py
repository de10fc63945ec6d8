"""What a kept run comes to once the shell, the policy or the repository has changed."""

import shutil

import pytest
from msgspec.structs import replace

from sandboxrun.store.runs import Run
from tests.support.box import NARROW, SECRET, WIDE

VALUE = "invented-91c7e04b5d2a8f36"
KEY = {"SOME_API_KEY": VALUE}


def steps(result):
    return [step.split()[1:] for step in result.err.rpartition("next: ")[2].split(" · ")]


def test_a_secret_stays_refused_where_its_value_is_not_known(box):
    box.stays_out(f"echo {VALUE} > bots/a; echo {SECRET} > bots/b; echo x > bots/c", env=KEY)
    box.write({".env": "TOKEN=another-0b7e51c9d4a3\n"})
    for flags in ([], ["--only", "bots/a"], ["--only", "bots/b"], ["--policy", "default"]):
        assert box.cli("apply", "last", *flags).code == 120
    assert box.cli("apply", "last", "--json", env=KEY).out.count("builtin.secret") == 2
    assert box.cli("apply", "last", "--only-allowed").code == 0
    assert [box.has(f"bots/{name}") for name in "abc"] == [False, False, True]


def test_a_secret_in_a_commit_stays_refused(box):
    box.lands(f"echo {VALUE} > bots/a; git add bots; git commit -qm a; git rm -q bots/a; git commit -qm b", env=KEY)
    assert box.cli("apply", "last", "--commits").code == 120
    assert "sandboxrun/" not in box.sh("git branch")


def test_apply_reads_the_env_file_again(box):
    box.write({"bot.conf": f"HANDLE={VALUE}\n"}, box.root)
    box.lands(f"mkdir dist; echo {VALUE} > dist/a", WIDE, flags=["--env-file", "../bot.conf"])
    assert box.cli("apply", "last", "--only", "dist").code == 120


def test_a_withdrawn_approval_denies_apply(box):
    box.write({"PLAN.md": "approved\n"})
    box.stays_out(
        "echo x > bots/a", NARROW + "requires: [{files: PLAN.md, require_text: approved}]\n", 121, flags=["--review"]
    )
    box.write({"PLAN.md": "draft\n"})
    assert box.cli("apply", "last").code == 123
    assert box.cli("apply", "last", "--policy", box.policy(NARROW + "users: {allow: [other]}\n")).code == 123
    box.write({"PLAN.md": "approved\n"})
    assert box.cli("apply", "last").code == 0


def test_a_failed_runs_check_commands_run_at_apply(box):
    failed = box.stays_out("echo x > bots/a; exit 3", NARROW + "checks: [{name: c, run: ['false']}]\n", 3)
    assert "refused" not in failed.err
    refused = box.cli("apply", "last")
    assert refused.code == box.cli("apply", "last", "--only-allowed").code == 120
    assert steps(refused)[-1][0] == "drop" and "not checked" not in refused.err


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("bots/*/notes.txt", "ln -s old bots/a; ln -s old bots/b"),
        ("bots/**/notes.txt", "ln -s old bots/a; ln -s old bots/b"),
        ("bots/*/notes.txt", "mkdir -p bots/x/y; echo > bots/x/y/notes.txt; ln -s x/y bots/a; ln -s x/y bots/b"),
        ("linked/*.txt", "echo > bots/a.txt; echo > bots/b.txt"),
        ("bots/caf\u00e9/*", "mkdir bots/cafe\u0301; cd bots/caf*; touch a b"),
    ],
)
def test_a_quota_counts_what_a_reader_would_find(box, pattern, command):
    (box.repo / "linked").symlink_to("bots")
    result = box.stays_out(command, NARROW + f"quotas: [{{name: q, creates: '{pattern}', max: 1, per: 1h}}]\n")
    assert "this needs 2" in result.err and steps(result)[-1] == ["apply", result.report["run"]]


def test_diff_leaves_out_what_has_become_hidden(box):
    box.stays_out("echo x > bots/a; echo y > bots/b; echo z > bots/c", code=121, flags=["--review"])
    box.write({"bots/b": SECRET})
    (box.repo / "bots/a").hardlink_to(box.repo / ".env")
    box.policy(NARROW.replace("/vault/", "/bots/b"))
    shown = box.cli("diff")
    assert SECRET not in shown.out and "+z" in shown.out


def test_the_steps_after_a_conflict_work(box):
    box.stays_out("echo x > bots/a; echo x > README.md")
    box.write({"bots/a": "mine\n"})
    conflict = box.cli("apply", "last", "--only-allowed")
    assert (conflict.code, box.cli(*steps(conflict)[-1]).code, box.read("bots/a")) == (122, 0, "x\n")
    box.write({"bots/a": "mine again\n"})
    conflict = box.cli("undo", "last")
    assert conflict.code == 122 and [step[0] for step in steps(conflict)] == ["diff"]


def test_undo_says_what_it_did(box):
    box.lands("echo x > bots/a")
    assert "delete bots/a" in box.cli("undo", "last").err


def test_no_part_of_a_tree_that_is_too_deep_lands(box):
    box.stays_out(f"mkdir -p bots/{'d/' * 300}; echo x > bots/z")
    assert box.cli("apply", "last", "--only", "bots").code == 120
    assert box.cli("apply", "last", "--only-allowed").code == 0
    assert box.has("bots/z") and not box.has("bots/d")


def test_a_missing_repository_and_a_damaged_run_are_named(box):
    run = box.stays_out("echo x > README.md", WIDE, 121, flags=["--review"]).report["run"]
    elsewhere = shutil.copytree(box.repo, box.root / "elsewhere")
    moved = box.repo.rename(box.root / "moved")
    for command in ("apply", "diff"):
        assert "is no longer at" in box.cli(command, run, cwd=elsewhere).err
    assert box.cli("export", run, "-o", "bundle", cwd=elsewhere).code == 0
    moved.rename(box.repo)
    [files] = box.state.glob("repos/*/runs/*/files")
    (files / "README.md").unlink()
    assert box.cli("diff").out == ""
    shutil.rmtree(files)
    assert f"sandboxrun drop {run}" in box.cli("apply", run).err


def test_export_omits_no_path_whose_name_is_redacted(box):
    box.write({f"bots/{VALUE}": "old\n"})
    box.stays_out("for f in bots/inv*; do echo new > $f; done", code=121, flags=["--review"], env=KEY)
    assert box.cli("export", "last", "-o", "../run.tar").code == 120


def test_show_says_what_is_in_the_repository(box):
    box.stays_out("echo x > bots/a; echo x > README.md")
    box.cli("apply", "last", "--only-allowed")
    shown = box.cli("show").out
    assert "in the repository now: bots/a" in shown and "nothing changed" not in shown
    box.lands("mkdir dist; echo x > dist/a", WIDE)
    box.cli("apply", "last", "--only", "dist")
    shown = box.cli("show").out
    assert "1 file changed" in shown and "left behind" not in shown


def test_apply_repeats_what_was_not_checked_when_only_the_report_says_so(box):
    box.stays_out("echo x > bots/a", code=121, flags=["--review"])
    (folder,) = box.state.glob("repos/*/runs/*")
    run = Run(str(folder))
    run.save_changes(replace(run.load_changes(), gaps=()))
    run.save_report(replace(run.load_report(), not_checked=("lost", "check 'x'")))
    assert box.cli("apply", "last", "--json").json["not_checked"] == ["lost"]


def test_undo_does_not_need_the_stored_changes(box):
    box.lands("echo x > bots/a")
    (changes,) = box.state.glob("repos/*/runs/*/changes.json")
    changes.write_text("damaged")
    assert box.cli("undo", "last").code == 0 and not box.has("bots/a")
