"""Times a run and the `audit` commands beside a trail of 100,000 records."""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.box import NARROW, Box

RECORDS = 100_000
ROUNDS = 61


def fill(box):
    box.lands("echo x > bots/a")
    record, head = box.audit()[0], "0" * 64
    del record["hash"]
    with open(box.state / "audit.jsonl", "wb") as trail:
        for number in range(RECORDS):
            body = json.dumps(record | {"run": f"{number:010x}", "previous": head}, separators=(",", ":"))[:-1]
            head = hashlib.sha256(body.encode()).hexdigest()
            trail.write(f'{body},"hash":"{head}"}}\n'.encode())
        trail.flush()
        os.fsync(trail)
        print(f"{RECORDS:,} records, {trail.tell() / 1e6:.0f} MB")


def time_runs(cases):
    times = {name: [] for name in cases}
    for number in range(ROUNDS):
        for name, (box, policy) in cases.items():
            start = time.perf_counter()
            box.lands(f"echo {number} > bots/a", policy)
            times[name].append(time.perf_counter() - start)
            box.cli("audit", "flush")  # so that no delivery competes with the next run
    for name, seconds in times.items():
        print(f"a run, {name}: {statistics.median(seconds) * 1000:.0f} ms")


def time_command(box, arguments):
    start = time.perf_counter()
    with box.start(arguments.split(), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{arguments}: {time.perf_counter() - start:.2f} s, {usage.ru_maxrss // 1024} MiB")


with tempfile.TemporaryDirectory() as root:
    empty, full, told = (Box(Path(root, name)) for name in ("empty", "full", "told"))
    fill(full)
    with_sink = NARROW + "audit: {sinks: [{command: ['true']}]}\n"
    time_runs({"new trail": (empty, NARROW), "long trail": (full, NARROW), "with a sink": (told, with_sink)})
    for arguments in ("audit verify", "audit", "audit --user nobody", "audit --json"):
        time_command(full, arguments)
