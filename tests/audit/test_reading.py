import json

import pytest

from sandboxrun.audit import chain

RECORDS = [
    {"event": "run", "run": "aa1", "user": "ann", "outcome": "promoted", "changes": [{"path": "bots/a/x"}]},
    {"event": "run", "run": "bb2", "user": "bö", "outcome": "denied", "labels": {"room": "a=b"}, "parents": ["aa1"]},
    {"event": "undo", "run": "aa1", "user": "\x1b[2J\nann\udce9", "touched": ["bots/ab"]},
]


@pytest.fixture
def filled(box):
    box.state.mkdir()
    for n, record in enumerate(RECORDS):
        chain.append(str(box.state), record | {"n": n, "repo": str(box.repo)})
    return box


def test_filters(filled):
    for flags, expected in {
        "--run aa": [0, 2],
        "--run last": [1],
        "--user bö --outcome denied --label room=a=b --parent aa1": [1],
        "--event run -n 1": [1],
        "--path ./bots/a/": [0],
        "--since 1h -n 2": [1, 2],
        "--since 2999-01-01": [],
    }.items():
        assert [record["n"] for record in filled.cli("audit", "--json", *flags.split()).json] == expected, flags


def test_text_stays_text(filled):
    out = filled.cli("audit").out
    assert "\\x1b[2J\\nann\\xe9" in out and "\x1b" not in out and "delegated by: aa1" in out


@pytest.mark.parametrize("arguments", ["--since yesterday", "--label room", "verify --head 12"])
def test_bad_input_is_explained(box, arguments):
    assert box.cli("audit", *arguments.split()).code == 125


def test_no_trail_is_an_empty_one(box):
    assert box.cli("audit", "--json").json == []
    assert box.cli("audit", "verify", "--json").json["records"] == 0


def test_following_prints_new_records_and_ends_with_its_reader(filled):
    with filled.start(["audit", "--follow", "--json", "-n", "1"]) as process:
        try:
            assert json.loads(process.stdout.readline())["n"] == 2
            chain.append(str(filled.state), {"n": 3})
            assert json.loads(process.stdout.readline())["n"] == 3
            process.stdout.close()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_run_is_recorded_in_full_and_an_edit_is_found(box):
    box.run("/bin/true; echo x > README.md", flags=["--user", "ann", "--label", "room=ops"])
    box.lands("echo x > bots/a")
    refused, landed = box.audit()
    assert (refused["user"], refused["labels"], refused["outcome"]) == ("ann", {"room": "ops"}, "refused")
    assert refused["findings"][0]["producer"] == "path judge"
    assert landed["digest"] and landed["policy_hash"] == refused["policy_hash"]
    assert box.cli("audit", "verify", "--head", landed["hash"]).code == 0
    trail = box.state / "audit.jsonl"
    trail.write_text(trail.read_text().replace("bots/a", "bots/b"))
    result = box.cli("audit", "verify")
    assert result.code == 1 and "line 2" in result.out
    trail.unlink()
    assert box.cli("audit", "verify").code == 1
