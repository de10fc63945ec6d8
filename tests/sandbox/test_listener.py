import shutil

import pytest

from tests.support.box import WIDE, snapshot


def test_every_program_is_listed_with_its_exit_code(each):
    result = each.lands(
        "env false || true; sh -c 'kill $$' || true; nowhere || true; for n in $(seq 200); do /bin/true; done"
    )
    listed = [(" ".join(program["argv"]), program["exit_code"]) for program in result.report["commands"]]
    if result.report["not_checked"]:
        assert "6.15" in result.report["not_checked"][0]
        return
    assert (
        listed[1:]
        == [("env false", 1), ("false", 1), ("sh -c kill $$", 143), ("seq 200", 0)] + [("/bin/true", 0)] * 200
    )


@pytest.mark.parametrize(
    "script",
    [
        "git mv bots/old bots/new",
        "cd bots; python3 -c \"import os; os.rename('old/', 'new'); os.rename('new/sub', 'sub')\"",
        "ln -s $PWD/bots ~/l; python3 -c \"import os; os.rename('$HOME/l/old', 'bots/new')\"",
        "chmod 555 bots/old/sub; python3 -c \"import os; os.rename('bots/old', 'bots/new')\"",
        "python3 -c \"import os; os.rename('bots/old', 'bots/full')\" || true",
    ],
)
def test_an_existing_folder_can_be_renamed(each, script):
    each.write({"bots/full/a": ""})
    twin = shutil.copytree(each.repo, each.root / "twin", symlinks=True)
    each.sh(script, twin)
    each.lands(script)
    assert snapshot(each.repo) == snapshot(twin)


def test_a_rename_never_moves_anything_outside_the_workspace(box):
    box.write({"dir/file": ""}, outside := box.root / "outside")
    box.sh(f"ln -s {outside} bots/out")
    inode = (outside / "dir").stat().st_ino
    for path in ("bots/out/dir", f"{outside}/dir"):
        assert (
            box.run(
                ["python3", "-c", f"import os; os.rename('{path}', 'bots/new')"], f"{WIDE}mounts: [{outside}]\n"
            ).code
            == 1
        )
    assert (outside / "dir").stat().st_ino == inode


@pytest.mark.parametrize(
    "create",
    [
        "cp .env src/.env.test",
        "mkdir -p a/b; cp .env a/b/.env",
        "ln .env src/plain",
        "mkdir src/.ssh; cp .env src/.ssh/k",
    ],
)
def test_a_secret_that_the_host_creates_meanwhile_leaves_the_view(each, create):
    wait = "n=0; while grep -rqs canary- . && [ $((n += 1)) -lt 200 ]; do sleep 0.05; done"
    policy = WIDE + "hide: [/vault/]\n"
    process = each.paused(
        "echo x > bots/a; chmod 555 src", f"{wait}; chmod 755 src; grep -rs canary- . || true", policy
    )
    each.sh(create)
    before = snapshot(each.repo)
    result = each.finish(process, "go\n")
    assert (result.code, result.out) == (0, ""), result.err
    assert before.items() < snapshot(each.repo).items()


def test_the_record_of_programs_can_be_turned_off_unless_a_rule_needs_it(each):
    policy = WIDE + "audit: {programs: false}\n"
    result = each.lands("git mv bots/old bots/new", policy)
    assert result.report["commands"] == [] and "audit.programs" in result.report["not_checked"][0]
    assert each.has("bots/new/notes.txt") and "not checked" not in result.err
    for rule in ("commands: {deny: [rm]}\n", "limits: {commands: 5}\n"):
        assert "policy.yaml:3: audit.programs" in each.stays_out("true", policy + rule, 125).err


def test_a_later_layer_cannot_turn_the_record_off(box):
    assert box.lands("true", "extends: default\naudit: {programs: false}\n").report["commands"]
