"""The search of a history misses no version of a file, and its memory does not grow with the number of files."""

import os
import sqlite3
import subprocess
import sys

import pytest

from sandboxrun.fs.tree import Tree
from sandboxrun.git import trees, versions
from sandboxrun.git.objects import ids_in_pack, pack_indexes
from sandboxrun.git.stored_set import StoredSet
from sandboxrun.git.versions import TreePair, versions_between
from sandboxrun.repo import git
from sandboxrun.repo.edits import between
from sandboxrun.workspace.states import WorkingTree
from tests.support.box import SANDBOXRUN, SECRET, WIDE

EVERY_OBJECT = "git cat-file --batch-all-objects --batch"
LIKE_A_PAIR = f"{'1' * 40} {'2' * 40}\n:100644"
ODD_FILES = {f"{LIKE_A_PAIR}/{LIKE_A_PAIR}": "1", os.fsdecode(b"\xff/\xfe"): "2", ":a/*/b c": "3", "src/é": "4"}
COMMIT = "git add -A; git commit -qm more;"


def checkout_of(box):
    return git.open_checkouts(str(box.repo), [""], box.env)[0]


@pytest.mark.parametrize("chunk", [7, 150, 1 << 20])
def test_comparing_level_by_level_finds_what_git_finds(box, monkeypatch, chunk):
    box.write(ODD_FILES)
    box.sh(f"{COMMIT} rm -r main.go bots/old; mkdir main.go; echo 1 | tee bots/old main.go/a; ln -s a b; {COMMIT}")
    checkout, ids = checkout_of(box), box.sh("git log --format=%T").split()
    pairs = [TreePair(old, new) for old in ids for new in ids]
    expected = [(e.path, e.id) for old, new, _ in pairs for e in between(checkout, old, new) if e.has_blob]
    monkeypatch.setattr(git, "_CHUNK_BYTES", chunk)
    monkeypatch.setattr(versions, "_FOLDERS_PER_CALL", 4)
    found = [version for some in versions_between(checkout, pairs) for version in some]
    assert sorted(found) == sorted(expected) and {path for path, _ in found} > ODD_FILES.keys()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_missing_tree_fails_the_comparison(box, is_old):
    ids = [box.sh("git rev-parse HEAD:").strip(), "1" * 40]
    with pytest.raises(git.GitError):
        list(versions_between(checkout_of(box), [TreePair(*(ids[::-1] if is_old else ids))]))


@pytest.mark.parametrize("version", [1, 2])
def test_both_kinds_of_pack_index_are_read(box, version):
    box.sh(f"git -c pack.indexVersion={version} repack -adq")
    (index,) = pack_indexes(f"{box.repo}/.git/objects/pack")
    assert list(ids_in_pack(index, "sha1")) == sorted(box.sh("git rev-list --objects --no-object-names HEAD").split())


def test_a_stored_set_holds_any_name():
    odd = os.fsdecode(b"a/" + b"\xff" * 9)
    names, stored = [odd, "a\0b", "a0", *map(str, range(2500))], StoredSet(sqlite3.connect(":memory:"), "names")
    stored.add(names)
    assert set(stored) == set(names) and list(stored.lacking(["a", *names, ""])) == ["a", ""]
    assert list(stored.with_prefix("a/")) == [odd] and list(stored.with_prefix("a\0")) == ["a\0b"]


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_a_secret_that_only_a_merge_brings_is_withheld(box, object_format):
    box.write({"src/deep/.env": f"TOKEN={SECRET}\n"})
    box.sh(
        f"rm -rf .git .env vault; git init -qb main --object-format={object_format}; {COMMIT} git switch -qc side;"
        f"echo 1 > a; {COMMIT} git switch -q main; echo 2 > b; {COMMIT} git merge -q --no-commit side 2>&1;"
        f"git add -f src; cp src/deep/.env copy; {COMMIT} git rm -q copy src/deep/.env; {COMMIT} git gc -q"
    )
    out = box.lands(f"{EVERY_OBJECT}; git rev-list --count HEAD", WIDE).out
    assert SECRET not in out and "print(1)" in out and out.endswith("\n5\n")


def test_a_packed_blob_is_shown_once_a_commit_names_it(box):
    box.sh("echo stray > a; git add a; git gc -q; git reset -q")
    assert "stray" not in box.lands(EVERY_OBJECT, WIDE).out
    box.sh("git add a; git commit -qm a")
    assert box.lands("git show HEAD:a", WIDE).out == "stray\n"


@pytest.mark.parametrize("listings", [0, 1, 10])
@pytest.mark.parametrize("near", [[], ["bots/old/sub/new", "main.go/a", ":a/*/new"]])
def test_a_commit_reads_the_same_however_its_folders_are_listed(box, monkeypatch, listings, near):
    box.write(ODD_FILES)
    box.sh(f"{COMMIT} git rm -qr .")
    monkeypatch.setattr(trees, "_MAX_LISTINGS", listings)
    checkout = checkout_of(box)
    with Tree(str(box.repo)) as repo, Tree(str(box.home)) as scratch:
        tree = trees.CommitTree(trees.CommitReader(checkout, checkout, WorkingTree(repo), scratch), "HEAD", near)
        assert tree.lookup("main.go/a") is tree.lookup("no/such") is None
        paths = list(tree.names(""))
        for path in paths:
            paths += [f"{path}/{name}" for name in tree.names(path)] if tree.lookup(path).kind == "dir" else []
    assert sorted(paths) == sorted(git.fields(checkout.git("ls-tree", "-rtz", "--name-only", "HEAD")))


@pytest.mark.slow
def test_a_commit_of_a_million_files_is_searched_in_little_memory(box):
    box.sh(
        r"""id=$(git rev-parse HEAD:main.go); kind='100644 blob'
        for level in 1 2 3; do id=$(seq -f "$kind $id@n%g" 100 | tr @ '\t' | git mktree); kind='040000 tree'; done
        git branch large $(git commit-tree -p HEAD -m large $id)"""
    )
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss >> 10)"
    argv = [sys.executable, "-c", measure, *SANDBOXRUN, *box.arguments("git rev-list --count large", WIDE)]
    commits, megabytes = subprocess.check_output(argv, cwd=box.repo, env=box.env).split()
    assert int(commits) == 2 and int(megabytes) < 150
