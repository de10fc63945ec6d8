"""The limits, where /sys/fs/cgroup/user is delegated to us."""

from pathlib import Path

import pytest

from tests.support.box import WIDE

DELEGATED = Path("/sys/fs/cgroup/user")
HOG = "python3 -c 'import time; x = b\"x\" * 60_000_000; time.sleep(60)'"


@pytest.mark.parametrize(
    ("key", "value", "script"),
    [
        ("memory", "100MB", f"(setsid {HOG} &); {HOG}"),
        ("memory", "50MB", "python3 -c 'import os; os.posix_fallocate(os.memfd_create(\"a\"), 0, 1 << 27)'"),
        ("processes", "10", "for n in $(seq 20); do sleep 60 & done; wait"),
    ],
    ids=["heap", "memory file", "processes"],
)
def test_a_limit_stops_the_run(each, key, value, script):
    result = each.stays_out(f"echo x > a; {script}", f"{WIDE}limits: {{{key}: {value}}}\n", 124)
    assert result.blamed == {None: f"limits.{key}"} and "limited by a cgroup" in result.err
    assert not list(DELEGATED.glob("sandboxrun-*"))


def test_the_kernel_holds_the_command_to_the_limits_and_it_lands_within_them(each):
    process = each.paused(
        "head -c 200M /dev/zero > big; rm big; echo x > a", policy=WIDE + "limits: {memory: 64MiB, processes: 3}\n"
    )
    (group,) = DELEGATED.glob("sandboxrun-*")
    members = [Path(f"/proc/{pid}/comm").read_text() for pid in (group / "cgroup.procs").read_text().split()]
    assert "sh\n" in members and int((group / "memory.peak").read_text()) <= 65 << 20
    assert [(group / name).read_text() for name in ("memory.max", "pids.max")] == [f"{64 << 20}\n", "256\n"]
    assert each.finish(process, "go\n").code == 0 and each.has("a") and not group.exists()


def test_the_next_run_removes_the_cgroup_of_one_that_was_killed(box):
    process = box.paused("true", policy=(policy := "limits: {memory: 1GB}\n"))
    (group,) = DELEGATED.glob("sandboxrun-*")
    process.kill()
    process.communicate(timeout=60)
    box.lands("true", policy)
    assert not group.exists()
