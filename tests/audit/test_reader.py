import json

import pytest

from sandboxrun.audit import chain
from sandboxrun.audit.reader import open_trail, verify


@pytest.fixture
def trail(tmp_path):
    for n in range(5):
        chain.append(str(tmp_path), {"n": n, "name": "caf\udce9", "padding": "x" * 40_000 * n})
    return tmp_path / "audit.jsonl"


def verified(trail, head=None):
    with open_trail(str(trail.parent)) as opened:
        return verify(opened, head)


@pytest.mark.parametrize(
    ("order", "line"), [("1234", 1), ("34", 1), ("0134", 3), ("02134", 2), ("01243", 4), ("011234", 3), ("012340", 6)]
)
def test_a_removal_a_repeat_or_a_reordering_names_its_line(trail, order, line):
    lines = trail.read_bytes().splitlines(keepends=True)
    trail.write_bytes(b"".join(lines[int(n)] for n in order))
    assert (verified(trail).ok, verified(trail).line) == (False, line)


@pytest.mark.parametrize("n", range(5))
@pytest.mark.parametrize("end", ["\n", ""])
def test_an_edit_names_its_line(trail, n, end):
    trail.write_text(trail.read_text().replace(f'"n":{n}', '"n":9').rstrip("\n") + end)
    assert verified(trail).line == n + 1


def test_only_a_known_head_exposes_a_cut_off_end(trail):
    lines = trail.read_text().splitlines(keepends=True)
    hashes = [json.loads(line)["hash"] for line in lines]
    trail.write_text("".join(lines[:3]))
    assert verified(trail).ok
    assert [verified(trail, head).ok for head in hashes] == [True, True, True, False, False]


@pytest.mark.parametrize(("cut", "records"), [(1, 5), (2, 4), (1000, 4)])
def test_the_chain_survives_a_crash_within_a_write(trail, cut, records):
    trail.write_bytes(trail.read_bytes()[:-cut])
    assert (verified(trail).ok, verified(trail).records) == (True, records)
    head = chain.append(str(trail.parent), {})
    assert verified(trail, head).ok and verified(trail).records == records + 1


def test_reading_backwards_finds_the_same_lines(trail):
    with open_trail(str(trail.parent)) as opened:
        forwards = [(end - len(line), line[:-1]) for end, line in opened.lines()]
        assert list(opened.lines_backwards()) == forwards[::-1]
