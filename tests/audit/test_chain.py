import json
from concurrent.futures import ThreadPoolExecutor

from sandboxrun.audit import chain


def records(state):
    return [json.loads(line) for line in (state / "audit.jsonl").read_text().splitlines()]


def test_concurrent_records_form_one_chain(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: chain.append(str(tmp_path), {"n": n}), range(40)))
    written = records(tmp_path)
    assert sorted(record["n"] for record in written) == list(range(40))
    assert [record["previous"] for record in written] == [chain.FIRST, *(record["hash"] for record in written[:-1])]


def test_half_a_line_left_by_a_crash_is_dropped(tmp_path):
    head = chain.append(str(tmp_path), {"n": 1})
    with open(tmp_path / "audit.jsonl", "a") as trail:
        trail.write('{"n": "' + "x" * 200_000)
    chain.append(str(tmp_path), {"n": 2})
    assert [(record["n"], record["previous"]) for record in records(tmp_path)] == [(1, chain.FIRST), (2, head)]
