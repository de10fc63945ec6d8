import os
import shutil
import subprocess
import tempfile

import pytest

from sandboxrun.errors import HostError
from sandboxrun.store.patch import FileDiff, FileVersion, hunks, patch_lines

GIT = shutil.which("git")
EDITS = {
    "CRLF": (b"a\r\nb\r\n", b"a\r\nc\r\nd\n"),
    "lone CR": (b"a\rb\x0c\n", b"a\rc\x0c\n"),
    "newline added": (b"a", b"a\n"),
    "newline removed": (b"a\n", b"a"),
    "no newline on either side": (b"a\nz", b"b\nz"),
    "not UTF-8": (b"caf\xe9\n", b"\xff\xfe\x85\n"),
    "looks like a patch": (b"-- a\n@@ -1 +1 @@ x\n", b"++ b\n@@ -1 +1 @@ x\n\\ No newline\n"),
}


def diff_of(old, new, git=GIT):
    return FileDiff(
        "f", FileVersion(0o100644, len(old), lambda: [old]), FileVersion(0o100644, len(new), lambda: [new]), git
    )


def numbered(count):
    return b"".join(b"line %d\n" % number for number in range(count))


def applied(folder, old, diff):
    (folder / "f").write_bytes(old)
    environ = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    patch = b"".join(patch_lines(diff))
    subprocess.run([GIT, "apply", "--whitespace=nowarn"], input=patch, cwd=folder, env=environ, check=True)
    return (folder / "f").read_bytes()


@pytest.mark.parametrize(("lines", "git"), [(0, GIT), (1000, GIT), (1000, None), (21_000, None)])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_patch_applies_byte_for_byte(tmp_path, edit, lines, git):
    old, new = (numbered(lines) + end for end in edit)
    assert applied(tmp_path, old, diff_of(old, new, git)) == new


def test_a_large_file_with_every_second_line_changed_shows_only_those_lines(tmp_path):
    old = numbered(60_000)
    new = b"".join(b"line %d%s\n" % (number, b"x" * (number % 2)) for number in range(60_000))
    marks = [line[:1] for line in hunks(diff_of(old, new))]
    assert [marks.count(mark) for mark in (b"-", b"+", b" ")] == [30_000] * 3
    assert applied(tmp_path, old, diff_of(old, new)) == new


def test_a_small_file_starts_no_process():
    assert hunks(diff_of(b"a\n", b"b\n", "/no/such/git")) == [b"@@ -1 +1 @@\n", b"-a\n", b"+b\n"]


def test_no_setting_or_attribute_affects_a_large_diff(tmp_path, monkeypatch):
    old, new = numbered(1000) + b"a\r\n", numbered(1000) + b"b\r\n"
    expected = hunks(diff_of(old, new, None))
    subprocess.run([GIT, "init", "-q"], cwd=tmp_path, env={}, check=True)
    for name in (".git/config", ".gitconfig"):
        with open(tmp_path / name, "a") as config:
            config.write("[diff]\ncontext = 9\nexternal = false\n[core]\nautocrlf = true\n")
    (tmp_path / ".gitattributes").write_text("* text -diff\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u9")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert hunks(diff_of(old, new)) == expected
    assert sorted(os.listdir(tmp_path)) == [".git", ".gitattributes", ".gitconfig"]


def test_a_failure_of_git_is_not_taken_for_an_empty_diff():
    with pytest.raises(HostError, match="git diff failed"):
        hunks(diff_of(numbered(1000), numbered(1001), shutil.which("false")))
