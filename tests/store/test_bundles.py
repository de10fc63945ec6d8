import hashlib
import io
import json
import random
import tarfile

import pytest

from sandboxrun.errors import UsageError
from sandboxrun.store.bundle import BundleReader
from tests.support.box import SECRET, WIDE, snapshot

WORK = (
    "echo x >> README.md; chmod +x main.go; rm -r bots/old/sub; mkdir -p a/empty; ln -s ../main.go a/l;"
    "rm src/app.py; mkdir src/app.py; printf '\\0' > \"$(printf 'src/app.py/\\377')\""
)
NEW = ["file", 0o644, hashlib.sha256(b"x").hexdigest()]


def archive(items, version=1):
    members = {"manifest.json": json.dumps({"version": version, "run": "r", "argv": [], "items": items}).encode()}
    members |= {f"files/{number}": b"x" for number, item in enumerate(items) if item[2] and item[2][0] == "file"}
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return output.getvalue()


def imported(box, bundle, policy=WIDE):
    return box.cli("import", str(bundle), "--policy", box.policy(policy))


@pytest.mark.parametrize("flags", [[], ["--review"]])
def test_an_import_lands_what_the_run_would_and_can_be_undone(box, make_box, flags):
    other, bundle = make_box(name="other"), box.root / "run.tar"
    start = snapshot(other.repo)
    box.run(WORK, WIDE, flags)
    assert box.cli("export", "last", "-o", str(bundle)).code == box.cli("apply", "last").code == 0
    assert imported(other, bundle).code == 0 and snapshot(other.repo) == snapshot(box.repo)
    assert other.cli("undo", "last").code == 0 and snapshot(other.repo) == start


@pytest.mark.parametrize(
    ("difference", "code"),
    [("echo y >> README.md", 122), ("rm README.md", 122), ("touch bots/old/sub/new", 122), ("chmod 664 README.md", 0)],
)
def test_a_base_that_differs_is_a_conflict(box, make_box, difference, code):
    other, bundle = make_box(name="other"), box.root / "run.tar"
    box.run(WORK, WIDE, ["--review"])
    box.cli("export", "last", "-o", str(bundle))
    other.sh(difference)
    assert imported(other, bundle).code == code and other.has("a") == (code == 0)


def test_a_run_with_a_secret_is_not_exported(box):
    box.stays_out("cat > bots/a", stdin=SECRET)
    assert box.cli("export", "last", "-o", "../run.tar").code == 120 and not (box.root / "run.tar").exists()


@pytest.mark.parametrize(
    ("items", "code"),
    [
        ([["../escaped", None, NEW]], 125),
        ([["/tmp/escaped", None, NEW]], 125),
        ([["l", None, ["symlink", 0o777, ".."]], ["l/escaped", None, NEW]], 125),
        ([["a", None, NEW], ["a", None, NEW]], 125),
        ([["a", None, ["file", 0o4755, NEW[2]]]], 125),
        ([["a", None, ["file", 0o644, "0" * 64]]], 125),
        ([["out/escaped", None, NEW]], 122),
        ([["l", None, ["symlink", 0o777, "/etc"]]], 120),
        ([[".env", NEW, None]], 120),
        ([[".git/hooks/pre-commit", None, NEW]], 0),
        ([["README.md", None, NEW]], 122),
        ([["src", ["dir", 0o755, ""], None]], 122),
        ([[".mcp.json", None, NEW]], 121),
    ],
)
def test_nothing_in_a_bundle_is_believed(box, items, code):
    box.sh("ln -s .. out")
    before = snapshot(box.repo)
    (bundle := box.root / "bundle").write_bytes(archive(items))
    assert imported(box, bundle).code == code
    assert snapshot(box.repo) == before and not (box.root / "escaped").exists() and not box.has(".git/hooks/pre-commit")


def test_a_damaged_bundle_is_only_ever_a_usage_error():
    good, dice = (
        archive([["d", None, ["dir", 0o755, ""]], ["d/a", NEW, NEW], ["l", NEW, ["symlink", 1, "d"]]]),
        random.Random(1),
    )
    refused = 0
    for _ in range(3000):
        data = bytearray(good[: dice.choice([dice.randrange(2600), len(good)])])
        for _ in range(dice.randrange(4) if data else 0):
            data[dice.randrange(min(len(data), 1600))] = dice.choice(b'\0\xff"[]/.\\-9 ,')
        try:
            for item, chunks in BundleReader(io.BytesIO(data), "b").contents():
                assert ".." not in item.path.split("/") and len(b"".join(chunks)) == 1
        except UsageError:
            refused += 1
    assert 1000 < refused < 3000
    with pytest.raises(UsageError, match="later sandboxrun"):
        BundleReader(io.BytesIO(archive([], version=2)), "b")
