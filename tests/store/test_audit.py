import json
from concurrent.futures import ThreadPoolExecutor

from sandboxrun.store import audit


def records(state):
    return [json.loads(line) for line in (state / "audit.jsonl").read_text().splitlines()]


def test_concurrent_records_form_one_chain(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: audit.append(str(tmp_path), {"n": n}), range(40)))
    chain = records(tmp_path)
    assert sorted(record["n"] for record in chain) == list(range(40))
    assert [record["previous"] for record in chain] == [audit.FIRST, *(record["hash"] for record in chain[:-1])]


def test_half_a_line_left_by_a_crash_is_dropped(tmp_path):
    head = audit.append(str(tmp_path), {"n": 1})
    with open(tmp_path / "audit.jsonl", "a") as trail:
        trail.write('{"n": "' + "x" * 200_000)
    audit.append(str(tmp_path), {"n": 2})
    assert [(record["n"], record["previous"]) for record in records(tmp_path)] == [(1, audit.FIRST), (2, head)]
