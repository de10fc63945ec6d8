"""What the command finds in git."""

import pytest

from sandboxrun.git.settings import without_credentials
from tests.support.box import NARROW, SECRET, WIDE

DUMP = "git cat-file --batch-all-objects --batch; cat .git/config"
SECOND = "echo 2 >> main.go; git commit -qam second; "
SHAPES = {
    "staged": "echo x > new; git add new; echo y >> README.md; git stash -q; git stash apply -q --index",
    "split": "git config core.splitIndex true; git update-index --split-index",
    "sparse": "git sparse-checkout set --sparse-index src",
    "packed": "git gc -q",
    "unborn": "rm -rf .git; git init -q; git add main.go",
    "submodule": "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm s",
    "shallow": SECOND + "git clone -q --depth 1 file://$PWD ../c; rm -rf .git; mv ../c/.git .",
    "borrowing": "git clone -q . ../a; git clone -qs ../a ../c; rm -rf .git; mv ../c/.git .",
    "sha256": "rm -rf .git; git init -q --object-format=sha256; git add main.go; git commit -qm start",
    "partial": SECOND + "git config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD ../c;"
    "rm -rf .git; mv ../c/.git .",
    "excludes": "mkdir -p ~/.config/git; echo vault > ~/.config/git/ignore",
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("has_secret", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_status_is_as_on_the_host(box, shape, has_secret):
    box.sh(SHAPES[shape])
    look = "git status -s; git submodule status | cut -c-41; git diff --cached; git stash list"
    expected = box.sh(look)
    if has_secret:
        box.sh("echo x > a.env; git add --sparse a.env")
    result = box.lands(f"{look}; git commit -q --allow-empty -m mine", WIDE)
    assert result.out == expected and "one-commit" not in result.err
    assert [commit["subject"] for commit in result.report["commits"]] == ["mine"]


@pytest.mark.parametrize(
    ("slip", "commits"),
    [
        ("git add -f .env; git commit -qm oops", 3),
        ("git add vault", 2),
        ("git add -f .env; git commit -qm oops; git reset -q HEAD~; git reflog expire --expire=now --all", 2),
        (f"echo 'PRIVATE KEY----- {SECRET}' > a.pem; git add a.pem; git commit -qm a; git rm -q a.pem", 3),
        ("git add -f .env; git reset -q; echo changed > .env", 2),
        ("git add -f .env; git reset -q; git gc -q --cruft", 2),
    ],
)
def test_no_secret_shows_even_after_a_clean_run(box, slip, commits):
    box.sh(SECOND)
    box.lands("true")
    box.sh(slip)
    result = box.lands(f"git status -s; {DUMP}; git rev-list --count HEAD")
    assert SECRET not in result.out and result.out.endswith(f"\n{commits}\n")


def test_a_file_that_becomes_hidden_leaves_the_history(each):
    each.sh("git add -f .env; git commit -qm oops")
    first = each.lands(f"git status -s; echo; {DUMP}")
    assert first.out.startswith("\n") and "print(1)" in first.out
    assert SECRET in each.lands("git show HEAD:.env", "reveal: [.env]\n").out
    each.sh("ln src/app.py b.env")
    assert "print(1)" not in each.lands(DUMP).out


def test_remotes_and_identity_come_without_credentials(box):
    box.sh(f"git remote add origin https://x:{SECRET}@example.test/r; git config http.extraheader {SECRET}")
    script = "git remote get-url origin; git var GIT_AUTHOR_IDENT; cat .git/config"
    out = box.lands(script, env={"GIT_AUTHOR_NAME": "Ann"}).out
    assert out.startswith("https://example.test/r\nAnn <dev@example.test>") and SECRET not in out


@pytest.mark.parametrize(
    "address", ["https://T@h/r", "https://h/r?t=T", "ssh://u:T@h/r", "ext::x T", "https://u:a/T@h"]
)
def test_addresses_lose_their_credentials(address):
    assert "T" not in without_credentials(address)


def test_a_pack_that_the_host_writes_meanwhile_stays_out_of_view(each):
    each.sh("git gc -q")
    show = "git log --format=%s; git cat-file --batch-all-objects --batch | grep -ac canary- || true"
    assert each.during("true", "git add -f .env; git commit -qm oops; git gc -q", show).out == "start\n0\n"


@pytest.mark.parametrize("packing", ["true", "git gc -q"])
def test_the_history_stays_whole_without_its_secrets(each, packing):
    each.sh(f"git add -f .env vault; git commit -qm oops; {SECOND}{packing}")
    looks = (
        "git log -p; git show HEAD:.env; git blame main.go; git diff HEAD~2; git cat-file --batch-all-objects --batch"
    )
    work = "git stash -q; git checkout -q HEAD~; git checkout -q main; echo x > bots/a; git add -A; git commit -qm a"
    result = each.lands(
        f"git rev-parse HEAD; git status -s; ({looks}) >&2; {work}",
        NARROW.replace("]}", ", '**']}", 1) + "git: commits\n",
    )
    assert result.out == each.sh("git rev-parse HEAD") and SECRET not in result.err
    assert each.sh(f"git show sandboxrun/{result.report['run']}:.env") == f"TOKEN={SECRET}\n"


def test_a_commit_cannot_put_a_withheld_blob_at_another_path(box):
    box.write({".env": "unknown to the scan\n"})
    box.sh("git add -f .env; git commit -qm oops")
    script = "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:.env),copy; git commit -qm a"
    assert box.stays_out(script, WIDE + "git: commits\n").blamed == {"copy": "builtin.hidden"}
