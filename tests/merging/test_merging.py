"""Files that both the run and the user change."""

import os
import random
import shlex

import pytest

from tests.support.box import NARROW, SECRET, WIDE

LINES = "".join(f"line {number}\n" for number in range(1, 21))
AGENT, USER = "sed -i 2s/2/agent/ bots/list", "sed -i 19s/19/user/ bots/list"
BOTH = LINES.replace("line 2\n", "line agent\n").replace("19", "user")
UNION = "write: {allow: ['**'], union: [bots/list]}\n"
REGISTER = """sed -i 's,^)$,\\t_ "bots/{0}"\\n),' cmd/launcher/main.go"""


def commit(box, content=LINES, **more):
    box.write({"bots/list": content, **more})
    box.sh("git add -A bots .git[a-z]*; git commit -qm list")


@pytest.mark.parametrize("state", ["committed", "changed", "untracked"])
def test_separate_edits_merge_and_can_be_undone_and_applied_again(each, state):
    if state != "untracked":
        commit(each, LINES if state == "committed" else "other\n")
    each.write({"bots/list": LINES})
    result = each.during(f"{AGENT}; chmod +x bots/list", f"{USER}; chmod o-r bots/list")
    assert (result.code, result.report["merged"]) == (0, ["bots/list"]), result.err
    assert "merged with your changes: bots/list" in result.err
    assert each.read("bots/list") == BOTH and (each.repo / "bots/list").stat().st_mode & 0o777 == 0o751
    assert each.cli("undo", "last").code == 0 and each.read("bots/list") == LINES.replace("19", "user")
    each.sh("sed -i 10s/10/later/ bots/list")
    assert each.cli("apply", "last").code == 0 and each.read("bots/list") == BOTH.replace("10", "later")


def test_a_kept_run_is_compared_and_merged_with_its_base(box):
    box.write({"bots/list": LINES})
    box.stays_out(AGENT, code=121, flags=["--review"])
    box.sh(USER)
    assert [line for line in box.cli("diff").out.splitlines()[4:] if line[0] in "+-"] == ["-line 2", "+line agent"]
    assert box.cli("apply", "last").code == 0 and box.read("bots/list") == BOTH


def test_a_run_that_landed_plainly_merges_after_an_undo(box):
    box.write({"bots/list": LINES})
    box.lands(AGENT)
    box.cli("undo", "last")
    box.sh(USER)
    assert box.cli("apply", "last").code == 0 and box.read("bots/list") == BOTH


def test_bases_cost_only_the_uncommitted_work(box):
    commit(box, **{"bots/large": "x\n" * 500_000})
    box.write({"dist/ignored": "x\n" * 500_000, "bots/mine": "mine\n"})
    process = box.paused("true")
    assert [path.name for path in box.state.glob("repos/*/runs/*/scratch/snapshot/files/*/*")] == ["mine"]
    assert box.finish(process, "go\n").code == 0


@pytest.mark.parametrize(
    ("attributes", "encode"),
    [
        ("", lambda text: text.replace("\n", "\r\n").encode()),
        ("* text eol=crlf", lambda text: text.replace("\n", "\r\n").encode()),
        ("* text=auto eol=lf", lambda text: text.replace("\n", "\r\n").encode()),
        ("", lambda text: b"\xef\xbb\xbf" + text.replace("line", "l\xednea").encode("latin-1")[:-1]),
        ("list working-tree-encoding=UTF-16", lambda text: text.encode("utf-16")),
        ("list working-tree-encoding=UTF-16", lambda text: f"\ufeff{text}".encode("utf-16-be")),
    ],
)
def test_line_ends_and_encodings_survive(box, attributes, encode):
    agent, user = (encode(LINES.replace(*edit)) for edit in (("line 2\n", "line agent\n"), ("19", "user")))
    commit(box, encode(LINES), **{"bots/.gitattributes": attributes, "bots/agent": agent})
    box.write({"user": user}, box.root)
    box.write({"bots/agent": agent})
    assert box.during("cp bots/agent bots/list", "cp ../user bots/list").code == 0
    assert (box.repo / "bots/list").read_bytes() == encode(BOTH)


@pytest.mark.parametrize(
    ("setup", "agent", "user"),
    [
        ("printf '\\0' >> bots/list", AGENT, USER),
        ("echo 'list -merge' > bots/.gitattributes", AGENT, USER),
        ("echo 'list merge=own' > bots/.gitattributes; git config merge.own.driver true", AGENT, USER),
        ("seq 1000000 >> bots/list", AGENT, USER),
        ("git update-index --assume-unchanged bots/list; sed -i 9d bots/list", AGENT, USER),
        ("true", "rm bots/list", USER),
        ("true", AGENT, "rm bots/list"),
        ("true", "ln -sf old bots/list", USER),
        ("true", AGENT, "ln -sf old/notes.txt bots/list"),
        ("true", "echo a > bots/new", "echo b > bots/new"),
    ],
)
def test_what_git_would_not_merge_is_a_conflict(box, setup, agent, user):
    commit(box)
    box.sh(setup)
    assert box.during(agent, user).code == 122


def test_a_file_that_the_user_changed_before_and_after_the_command_has_no_base(box):
    commit(box)
    process = box.paused("true", f"{AGENT}; echo written; read go")
    box.sh("sed -i 10s/10/mistake/ bots/list; sleep 0.1")
    process.stdin.write("go\n")
    process.stdin.flush()
    assert process.stdout.readline() == "written\n"
    box.sh("git checkout -q bots/list")
    result = box.finish(process, "go\n")
    assert result.code == 122 and "is not known" in result.err and box.read("bots/list") == LINES


def test_an_edit_that_the_command_has_seen_merges(each):
    commit(each)
    assert each.during("true", USER, AGENT).code == 0 and each.read("bots/list") == BOTH


def test_a_file_that_moves_during_the_checks_is_merged_and_checked_again(box):
    commit(box)
    box.launch_after(
        "import sandboxrun.pipeline.outcome as outcome\n"
        "real = outcome.evaluate\n"
        "def evaluate(*arguments):\n"
        "    verdict = real(*arguments)\n"
        f"    os.system('grep -q user bots/list || {USER}')\n"
        "    return verdict\n"
        "outcome.evaluate = evaluate"
    )
    check = "checks: [{name: not both, run: [sh, -c, '! grep -q user bots/list']}]\n"
    assert box.run(AGENT, NARROW + check).code == 120
    box.sh("git checkout -q bots/list")
    box.lands(AGENT)
    assert box.read("bots/list") == BOTH


def test_a_refused_merge_keeps_the_commands_own_version(box):
    commit(box)
    check = "checks: [{name: not both, run: [sh, -c, '! grep -q user bots/list']}]\n"
    assert box.during(AGENT, USER, policy=NARROW + check).code == 120
    assert "user" not in box.cli("diff").out
    box.sh("git checkout -q bots/list")
    assert box.cli("apply", "last").code == 0 and box.read("bots/list") == BOTH.replace("user", "19")


def test_a_secret_that_only_the_merge_completes_is_refused(box):
    box.write({"bots/list": "a\n1\n2\n3\n4\nb\n"})
    result = box.during(f"sed -i 1s/a/{SECRET}/ bots/list", "sed -i 6s/b/c/ bots/list")
    assert result.code == 120 and result.blamed == {"bots/list": "builtin.secret"}


@pytest.mark.parametrize(("merge", "code"), [("clean", 0), ("off", 122)])
def test_line_rules_judge_only_what_the_run_changed(box, merge, code):
    commit(box)
    policy = f"write: {{allow: ['**'], merge: {merge}}}\n"
    policy += "checks: [{name: lines, files: bots/list, added_lines: ^ok$, removed_lines: ^$}]\n"
    assert box.during("echo ok >> bots/list", "sed -i 2s/2/user/ bots/list", policy=policy).code == code


def test_a_union_keeps_both_additions_and_revives_no_deleted_line(each):
    commit(each)
    assert each.during("echo agent >> bots/list", "echo user >> bots/list", policy=UNION).code == 0
    assert each.read("bots/list") == LINES + "user\nagent\n"
    assert each.during("sed -i 2s/2/agent/ bots/list", "sed -i 2d bots/list", policy=UNION).code == 122


def test_bots_that_are_created_at_once_all_land(box):
    box.write({"cmd/launcher/main.go": 'package main\n\nimport (\n\t_ "embed"\n)\n', "agents/.keep": ""})
    script = "mkdir -p agents/{0}/prompts; echo 'a: 1' > agents/{0}/config.yaml; "
    script += "echo '# Security' > agents/{0}/prompts/system.md; " + REGISTER
    quota, names = {"FATHER_BOT_MAX_CREATES_PER_HOUR": "9"}, "abcdef"
    runs = [box.start(["--policy", "father", "--", "sh", "-ec", script.format(name)], quota) for name in names]
    assert [box.finish(run).code for run in runs] == [0] * len(names)
    assert [box.read("cmd/launcher/main.go").count(f'"bots/{name}"') for name in names] == [1] * len(names)


def test_overlapping_edits_can_land_with_markers(box):
    commit(box)
    result = box.during(f"{AGENT}; echo a > bots/new", "sed -i 2s/2/user/ bots/list; echo b > bots/new")
    assert result.code == 122 and f"sandboxrun apply {result.report['run']} --markers" in result.err
    applied = box.cli("apply", "last", "--markers")
    assert applied.code == 0 and "with conflict markers: bots/list, bots/new" in applied.err
    marked = f"<<<<<<< repository\nline user\n=======\nline agent\n>>>>>>> run {result.report['run']}\n"
    assert box.read("bots/list") == LINES.replace("line 2\n", marked)


def test_markers_never_show_a_credential(box):
    box.write({".npmrc": f"a=1\n//example.test/:_authToken={SECRET}x\nb=1\n"})
    assert box.during("sed -i s/=1/=2/ .npmrc", "sed -i s/=1/=3/ .npmrc", policy=WIDE).code == 121
    assert box.cli("apply", "last", "--markers").code == 122 and "<<<" not in box.read(".npmrc")


def test_a_retry_does_not_overwrite_what_the_user_changed_after_the_first_attempt(box):
    commit(box)
    script = f'if [ -z "$SANDBOXRUN_FEEDBACK" ]; then {AGENT}; echo x > README.md; echo ready >&2; sleep 0.5; fi'
    process = box.start(box.arguments(script, NARROW + "recovery: {reprompt: 1}\n"))
    while process.stderr.readline() != "ready\n":
        pass
    box.sh(USER)
    assert box.finish(process).code in (0, 122) and "user" in box.read("bots/list")


def test_an_import_merges_with_a_base_from_the_history(box):
    commit(box)
    box.stays_out(AGENT, code=121, flags=["--review"])
    box.cli("export", "last", "-o", "../run.tar")
    box.sh(f"{USER}; git commit -qam user")
    assert box.cli("import", "../run.tar").code == 0 and box.read("bots/list") == BOTH


@pytest.mark.parametrize("file", ["policy.yaml", "repo/.sandboxrun.yaml"])
def test_the_summary_says_how_to_apply_a_run_after_correcting_its_policy(box, file):
    box.policy("write: {allow: [bots/]}\n", file)
    result = box.stays_out("echo x > README.md", str(box.root / file) if "/" not in file else None)
    command = shlex.split(result.err.partition("then: sandboxrun ")[2].splitlines()[0])
    assert box.cli(*command).code == 120
    box.policy("write: {allow: [README.md]}\n", file)
    assert box.cli(*command).code == 0 and box.read("README.md") == "x\n"


def random_edits(chance, side):
    """A script that edits some lines of some files, and may commit."""
    steps = []
    for number in range(chance.randint(1, 3)):
        line, text = chance.randint(1, 12), f"{side} {number}"
        edit = chance.choice([f"{line}d", f"{line}a {text}", f"{line}c {text}", f"{line}c same"])
        steps.append(f"sed -i '{edit}' bots/{chance.choice('ab')}")
        steps += [f"git commit -qam {side} --allow-empty"] * chance.randint(0, 1)
    return "; ".join(steps)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SANDBOXRUN_RANDOM_CASES", "4"))))
def test_random_edits_and_commits_merge_as_in_git(each, seed):
    chance = random.Random(f"{seed} {each.flags}")
    commit(each, **{"bots/a": LINES, "bots/b": LINES})
    agent, user = random_edits(chance, "agent"), random_edits(chance, "user")
    save = "git commit -qam rest --allow-empty"
    each.sh(f"git clone -q . ../oracle; cd ../oracle; git switch -qc agent; {agent}; {save}; git switch -q main")
    is_clean = each.sh(f"{user}; {save}; git merge -q agent >&2 && echo clean || true", each.root / "oracle")
    process = each.paused(agent, policy=None)
    each.sh(user)
    history, result = each.sh("git rev-parse main").strip(), each.finish(process, "go\n")
    assert result.code == (0 if is_clean else 122), (agent, user, result.err)
    for name in ("bots/a", "bots/b") if is_clean else ():
        assert each.read(name) == (each.root / "oracle" / name).read_text(), (agent, user)
    assert history in each.sh("git rev-list main")
    assert all(commit["id"] in each.sh("git rev-list --all") for commit in result.report["commits"] if is_clean)
