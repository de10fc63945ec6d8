"""`git: follow`, as the default policy has it."""

import shlex

import pytest

from tests.support.box import SECRET, snapshot

COMMIT = "echo x >> a; git add a; git commit -qm agent a"
FOLLOW = "write: {allow: [bots/, a]}\ngit: follow\n"
STATE = "git for-each-ref; cat $(git rev-parse --git-path HEAD); git ls-files --stage; git status -s"


def log(box, *arguments):
    return box.sh(f"git log --format=%s {' '.join(arguments)}").split()


def nothing_moves(box, script, code, policy=None):
    before = box.sh(STATE)
    result = box.stays_out(script, policy, code)
    assert box.sh(STATE) == before
    return result


def test_commits_branches_and_tags_arrive_and_can_be_undone_and_applied_again(each):
    each.sh("echo staged > src/app.py; git add src; echo unstaged >> README.md")
    before, status = each.sh(STATE), each.sh("git status -s")
    script = f"{COMMIT}; git switch -qc feature; {COMMIT}; git tag v1; git tag -m text v2; git for-each-ref"
    result = each.lands(script, None)
    after = each.sh(STATE)
    assert each.sh("git for-each-ref refs/heads refs/tags") == result.out and each.sh("git status -s") == status
    assert each.sh("git branch --show-current; git rev-parse --abbrev-ref @{-1}") == "feature\nmain\n"
    assert "sandboxrun: land run" in each.sh("git reflog main") and not each.sh("git fsck --strict --no-dangling")
    assert [commit["branch"] for commit in result.report["commits"]] == ["feature", "feature"]
    assert each.cli("undo", "last").code == 0 and each.sh(STATE) == before
    assert [commit["branch"] for commit in each.cli("show", "--json").json["commits"]] == [None, None]
    assert each.cli("apply", "last").code == 0 and each.sh(STATE) == after


def test_a_run_that_only_changes_references_lands_waits_for_review_and_is_undone(box):
    before = box.sh(STATE)
    assert box.run("git switch -qc feature", None, ["--review"]).code == 121 and box.sh(STATE) == before
    assert box.cli("apply", "last").code == 0 and box.sh("git branch --show-current") == "feature\n"
    assert box.cli("runs", "--json").json[0]["status"] == "promoted"
    assert box.cli("undo", "last").code == 0 and box.sh(STATE) == before


def test_switching_to_another_branch_takes_the_user_there(box):
    box.sh("git branch old; echo new > new; git add new; git commit -qm new")
    status = box.sh("git status -s")
    box.lands("git switch -q old", None)
    assert box.sh("git branch --show-current") == "old\n" and box.sh("git status -s") == status


@pytest.mark.parametrize(
    "later", ["git commit -qm later --allow-empty", "git switch -qc other", "git switch -q --detach"]
)
def test_undo_changes_nothing_once_the_references_have_moved(box, later):
    box.lands(COMMIT, None)
    box.sh(later)
    before = box.sh(STATE)
    assert box.cli("undo", "last").code == 122 and box.sh(STATE) == before and box.has("a")


@pytest.mark.parametrize(
    "meanwhile",
    [
        "git commit -qm user --allow-empty",
        "git switch -qc other",
        "git rev-parse HEAD > .git/MERGE_HEAD",
        "GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi HEAD 2> /dev/null",
        "git switch -q --detach; git worktree add -q ../other main",
    ],
)
def test_a_branch_that_cannot_move_gets_a_side_branch(box, meanwhile):
    process = box.paused(f"{COMMIT}; git rev-parse HEAD > id", policy=None)
    box.sh(meanwhile)
    head, result = box.sh("git rev-parse HEAD; git ls-files --stage"), box.finish(process, "go\n")
    assert result.code == 0 and box.sh("git rev-parse HEAD; git ls-files --stage") == head
    branch = result.report["commits"][0]["branch"]
    assert box.sh(f"git rev-parse {branch}") == box.read("id") and box.read("a") == "x\n"
    if "other" in meanwhile and "worktree" not in meanwhile:  # main is free, so it moves without HEAD
        assert branch == "main"
    else:
        assert branch == f"sandboxrun/{result.report['run']}" and f"the commits land as {branch}" in result.err


def test_nothing_is_rewritten_or_deleted(box):
    box.sh("git branch spare; git tag v1; git commit -qm second --allow-empty")
    before = box.sh("git for-each-ref")
    result = box.lands(
        "echo x > a; git add a; git commit -q --amend -m amended; git branch -qD spare; git tag -f v1", None
    )
    assert box.sh("git for-each-ref | grep -v sandboxrun/") == before and "you keep spare" in result.err
    assert log(box, f"sandboxrun/{result.report['run']}") == ["amended", "start"]


def test_a_reset_to_an_earlier_commit_is_held(box):
    box.sh("echo x > a; git add a; git commit -qm second")
    assert set(nothing_moves(box, "git reset -q --hard HEAD~", 121).blamed.values()) == {"builtin.history"}


def test_a_linked_worktree_moves_only_its_own_head(box):
    box.sh("git worktree add -q -b side ../linked")
    main = box.sh("git rev-parse main; git ls-files --stage")
    box.lands(f"{COMMIT}; git branch -f main; git switch -qc next", None, cwd=box.root / "linked")
    assert box.sh("git rev-parse main; git ls-files --stage") == main and log(box, "side") == ["agent", "start"]
    assert box.sh("git branch --show-current; git status -s", box.root / "linked") == "next\n"


def test_a_submodule_and_its_parent_move_together(box):
    box.sh("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm lib")
    box.sh("git -C lib switch -q --detach")
    status = box.sh("git status -s")
    box.lands(f"cd lib; {COMMIT}; cd ..; git commit -qam bump", None)
    assert box.sh("git status -s") == status and box.sh("git -C lib log -1 --format=%s") == "agent\n"
    assert box.cli("undo", "last").code == 0 and box.sh("git status -s") == status and log(box, "-1") == ["lib"]


def test_a_detached_head_follows(box):
    box.sh("git switch -q --detach")
    box.lands(COMMIT, None)
    assert log(box) == ["agent", "start"] and log(box, "main") == ["start"] and not box.sh("git status -suno")


def test_an_unborn_head_gets_its_first_commit(box):
    box.sh("rm -rf .git; git init -qb main")
    box.lands(COMMIT, None)
    assert log(box) == ["agent"] and box.sh("git ls-files; git status -suno") == "a\n"
    assert box.cli("undo", "last").code == 0 and not box.sh("git for-each-ref; git ls-files")


@pytest.mark.parametrize("end", ["echo y > draft", "cd ../../..; git worktree remove .claude/worktrees/w"])
def test_a_worktree_that_the_command_adds_holds_nothing(each, end):
    before = snapshot(each.repo)
    result = each.lands(
        f"git worktree add -q -b w .claude/worktrees/w; cd .claude/worktrees/w; {COMMIT}; {end}", FOLLOW
    )
    assert log(each, "w") == ["agent", "start"] and snapshot(each.repo) == before
    assert bool(result.report["left_behind"]) == ("draft" in end)


def test_a_commit_that_takes_in_uncommitted_work_says_so(box):
    box.sh("echo staged >> src/app.py; git add src; echo unstaged >> README.md")
    result = box.lands("echo more >> src/app.py; git commit -qam all", None)
    assert "took in your uncommitted work in README.md, src/app.py" in result.err and not box.sh("git status -suno")


@pytest.mark.parametrize(
    ("setup", "script"),
    [
        ("echo later > a", "git commit -qam all"),
        ("true", "echo other > a; git commit -qam all"),
        ("true", "git rm -qf a; mkdir a; echo x > a/b; git add a; git commit -qm folder"),
    ],
)
def test_a_staged_version_is_never_dropped(box, setup, script):
    box.sh(f"echo staged > a; git add a; {setup}")
    result = box.lands(script, None)
    assert box.sh("git show :a") == "staged\n" and "your staged version stays" in result.err


def test_a_staged_reordering_is_not_taken_for_committed(box):
    box.sh("seq 9 > a; git add a; git commit -qm a; sed -i '1d;9a 1' a; git add a; seq 9 > a")
    staged = box.sh("git show :a")
    assert "took in" not in box.lands(COMMIT, None).err and box.sh("git show :a") == staged


def test_a_merged_edit_is_not_said_to_be_taken_in_nor_exported(box):
    box.sh("seq 9 > a; git add a; git commit -qm a; git clone -q . ../clone")
    result = box.during(COMMIT, "sed -i 1s/1/private/ a", policy=None)
    assert result.report["merged"] == ["a"] and "took in" not in result.err
    assert box.cli("export", "last", "-o", "../run.tar").code == 0
    assert b"private" not in (box.root / "run.tar").read_bytes()
    assert box.cli("import", "../run.tar", cwd=box.root / "clone").code == 0
    assert box.sh("git log -1 --format=%s; git status -s", box.root / "clone") == "agent\n"


@pytest.mark.parametrize("leave", ["git reset -q --hard HEAD~", "git switch -q main"])
def test_an_untracked_file_that_goes_away_with_a_commit_is_held(box, leave):
    box.write({"mine": "mine\n"})
    result = nothing_moves(box, f"git switch -qc w; git add mine; git commit -qm w; {leave}", 121)
    assert result.blamed["mine"] == "builtin.uncommitted"


def test_a_branch_named_sandboxrun_does_not_block_the_side_branch(box):
    box.sh("git branch sandboxrun")
    result = box.during(COMMIT, "git commit -qm user --allow-empty", policy=None)
    assert log(box, f"sandboxrun-{result.report['run']}") == ["agent", "start"]


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_an_unfinished_operation_is_held(box, operation):
    box.sh(
        "git switch -qc o; echo o > main.go; git commit -qam o; git switch -q main; echo m > main.go; git commit -qam m"
    )
    assert f"leaves a {operation} unfinished" in nothing_moves(box, f"git {operation} o || true", 121).err


def test_no_hint_copies_over_a_hidden_file(box):
    assert "to fetch it" not in box.lands("cp .env.example .env", None).err


def test_the_index_is_never_taken_from_the_run(box):
    hostile = "git update-index --add --cacheinfo 100755,$(echo x | git hash-object -w --stdin),.envrc"
    box.lands(f"{COMMIT}; {hostile}; git update-index --skip-worktree README.md", None)
    assert not box.sh("git diff --cached; git ls-files -v | grep -v ^H || true")


def test_files_outside_a_sparse_checkout_stay_out_of_the_status(box):
    box.sh("git sparse-checkout set src")
    blob = "100644,$(echo x | git hash-object -w --stdin)"
    script = (
        f"git update-index --add --cacheinfo {blob},bots/old/notes.txt --cacheinfo {blob},bots/new; git commit -qm a"
    )
    box.lands(script, None)
    assert log(box) == ["a", "start"] and not box.sh("git status -suno")


def test_another_gits_lock_stops_the_landing_and_stays(box):
    result = box.during(COMMIT, "touch .git/index.lock", policy=None)
    assert result.code == 125 and "index.lock" in result.err and not box.has("a") and log(box) == ["start"]
    box.sh("rm .git/index.lock")
    assert box.cli("apply", "last").code == 0 and log(box) == ["agent", "start"]


def test_the_summary_gives_the_command_that_signs_the_commits(box):
    box.sh("ssh-keygen -qN '' -t ed25519 -f ../key; git config gpg.format ssh; git config user.signingkey ../key")
    box.sh("git config commit.gpgsign true; echo unstaged >> README.md")
    command = box.lands(COMMIT, None).err.partition("unsigned; to sign them: ")[2].splitlines()[0]
    box.sh(f"{command} > /dev/null 2>&1")
    assert "gpgsig" in box.sh("git cat-file commit main") and log(box) == ["agent", "start"]


EMPTY_FOLDER = """$( (git ls-tree HEAD; printf "040000 tree $(git mktree < /dev/null)\\tb\\n") | git mktree)"""


@pytest.mark.parametrize(
    ("script", "code", "rule"),
    [
        ("echo x > b; git add b; git commit -qm a; git rm -q b; git commit -qm b", 120, "write.allow"),
        ("git merge -q --ff-only ahead; git checkout -q HEAD~ -- README.md", 120, "write.allow"),
        ("git branch -f behind ahead", 120, "write.allow"),
        ("git symbolic-ref HEAD refs/heads/ahead", 120, "write.allow"),
        ("git update-ref HEAD $(git commit-tree -p HEAD -p ahead -m a ahead^{tree})", 120, "write.allow"),
        (f"git update-ref HEAD $(git commit-tree -p HEAD -m a {EMPTY_FOLDER})", 120, "builtin.history"),
        ("echo sandboxrun-masked-1 > a; git add a; git commit -qm a; rm a", 120, "builtin.placeholder"),
        ("echo x > bots/a.log; git add -f bots; git commit -qm a", 121, "write.discard"),
        (f"git tag -m {SECRET} v1", 120, "builtin.secret"),
        (f"git branch {SECRET}", 120, "builtin.secret"),
        ("git tag -m a v1; git tag -m b v2 v1 2> /dev/null", 120, "builtin.history"),
    ],
)
def test_every_commit_move_name_and_tag_is_judged(box, script, code, rule):
    box.sh("git branch behind; git switch -qc ahead; echo y > README.md; git commit -qam ahead; git switch -q main")
    result = nothing_moves(box, script, code, FOLLOW)
    assert rule in result.blamed.values() and SECRET not in result.err


@pytest.mark.parametrize(
    "change",
    [
        "--cacheinfo 100644,$(git rev-parse HEAD:.env),copy",
        "--cacheinfo 100644,$(echo x | git hash-object -w --stdin),.env",
        "--force-remove .env",
    ],
)
def test_no_commit_changes_or_copies_a_hidden_file(box, change):
    box.sh("git add -f .env; git commit -qm secret")
    nothing_moves(box, f"git update-index --add {change}; git commit -qm a", 120)


@pytest.mark.parametrize(
    "disguise",
    [
        "git replace $bad $good",
        "echo $(git rev-parse HEAD main~2) > .git/info/grafts",
        "git commit-graph write --reachable; echo $(git rev-parse HEAD) > .git/shallow",
    ],
)
def test_history_is_read_as_the_host_will_read_it(box, disguise):
    script = "echo x > b; git add b; git commit -qm a; bad=$(git rev-parse HEAD); git rm -q b; git commit -qm b; "
    script += f"good=$(git commit-tree -p main~2 -m a main~2^{{tree}}); {disguise}"
    nothing_moves(box, script, 120, FOLLOW)


def test_a_malformed_object_holds_the_run(box):
    tree = "$(printf '100644 .git\\0aaaaaaaaaaaaaaaaaaaa' | git hash-object -w -t tree --literally --stdin)"
    nothing_moves(box, f"id=$(git commit-tree -p HEAD -m a {tree}); echo $id > .git/refs/heads/main", 121)


def test_only_branches_and_tags_land_and_none_that_shadows_a_name(box):
    box.sh("git tag v1; git branch topic/a; git remote add origin ../x; git update-ref refs/remotes/origin/main HEAD")
    before, short = box.sh("git for-each-ref"), box.sh("git rev-parse --short HEAD").strip()
    names = ["heads/v1", "tags/main", "heads/origin/main", "heads/origin/next", "heads/HEAD", "heads/FETCH_HEAD"]
    names += [f"heads/{short}", "heads/heads/main", "heads/topic", "heads/-f", "notes/commits", "remotes/a/b"]
    writes = (f"mkdir -p .git/refs/{name.rpartition('/')[0]}; echo $id > .git/refs/{name}" for name in names)
    script = "id=$(git rev-parse HEAD); git pack-refs --all; rm -rf .git/refs/heads/topic; " + "; ".join(writes)
    box.lands(f"{script}; git hash-object -w README.md > .git/refs/tags/blob", None)
    assert box.sh("git for-each-ref") == before


def test_a_stash_neither_lands_nor_counts(box):
    result = box.lands(f"{COMMIT}; mkdir .husky; echo x > .husky/a; git add .husky; git stash -q", None)
    assert log(box, "--all") == ["agent", "start"] and f"apply {result.report['run']} --commits" in result.err


def test_a_later_layer_can_only_move_git_towards_scratch(box):
    box.write({".sandboxrun.yaml": "version: 1\ngit: scratch\n"})
    box.lands(COMMIT, None)
    assert log(box, "--all") == ["start"]


@pytest.mark.parametrize("meanwhile", ["true", "git commit -qm user --allow-empty"])
def test_a_bundle_carries_the_commits(box, meanwhile):
    box.sh(f"git clone -q . ../clone; cd ../clone; {meanwhile}")
    result = box.run(f"git switch -qc feature; {COMMIT}; git tag -m a v1; git for-each-ref", None, ["--review"])
    assert box.cli("export", "last", "-o", "../run.tar").code == 0
    clone = box.root / "clone"
    assert box.cli("import", "../run.tar", cwd=clone).code == 0
    assert box.sh("git for-each-ref refs/heads/feature refs/tags", clone).splitlines() == result.out.splitlines()[::2]
    status = "feature\n" if meanwhile == "true" else "main\n?? a\n"
    assert box.sh("git branch --show-current; git status -s", clone) == status


def test_the_commits_of_a_bundle_are_judged_again(box):
    box.run("echo x > b; git add b; git commit -qm a; git rm -q b; git commit -qm b", None, ["--review"])
    box.cli("export", "last", "-o", "../run.tar")
    assert box.cli("import", "../run.tar", "--policy", box.policy(FOLLOW)).code == 120 and log(box) == ["start"]
    box.run(f"git commit -q --allow-empty -m {shlex.quote(SECRET)}", None)
    assert box.cli("export", "last", "-o", "../run.tar").code == 120
