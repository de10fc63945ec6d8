import signal

import pytest

from sandboxrun.sandbox.limits import Cgroup, find_delegated
from tests.support.box import WIDE

HOG = "python3 -c 'import time; x = b\"x\" * 60_000_000; time.sleep(60)'"


@pytest.mark.parametrize(
    ("key", "value", "script"),
    [
        ("timeout", "300ms", "sleep 60"),
        ("memory", "100MB", f"(setsid {HOG} &); {HOG}"),
        ("processes", "10", "for n in $(seq 20); do sleep 60 & done; wait"),
        ("disk", "1MB", "head -c 2M /dev/zero > big"),
        ("disk", "1MB", "head -c 2M /dev/zero > ~/big; sleep 60"),
    ],
)
def test_a_limit_stops_the_whole_tree_and_keeps_the_work(each, key, value, script):
    result = each.stays_out(f"echo x > a; {script}", f"{WIDE}limits: {{{key}: {value}}}\n", 124)
    assert result.blamed == {None: f"limits.{key}"}
    assert each.cli("apply", "last", "--only", "a").code == 0 and each.has("a")


def test_files_in_memory_count_as_memory(box):
    box.stays_out("head -c 40M /dev/zero > /dev/shm/a; sleep 60", "limits: {memory: 20MB}\n", 124)


def test_a_run_within_its_limits_lands_and_says_how_it_was_limited(each):
    each.write({"big": b"x" * 3_000_000})
    result = each.lands("sleep 0.1; echo x > a", WIDE + "limits: {timeout: 1h, memory: 1GB, processes: 5, disk: 1MB}\n")
    assert "limited by" in result.err


def test_a_command_that_ignores_the_signal_is_killed_after_the_grace_period(box):
    process = box.paused("trap '' TERM; echo x > bots/a", "sleep 600")
    process.send_signal(signal.SIGTERM)
    assert box.finish(process, "go\n").code == 143 and box.cli("apply", "last").code == 0


def test_mass_deletion_is_held_but_a_move_is_not(each):
    each.write({f"data/{n}": str(n % 3) for n in range(6)})
    policy = "write: {allow: ['**'], max_deletes: 4}\n"
    each.lands("mv data moved", policy)
    assert each.stays_out("cp moved/1 one; rm -r moved", policy, 121).blamed == {None: "write.max_deletes"}


def test_a_delegated_cgroup_is_given_the_limits(fs):
    fs.create_file("/own", contents="0::/\n")
    controllers = fs.create_file("/cg/cgroup.subtree_control", contents="cpu\n")
    assert find_delegated("/cg", "/own") is None
    controllers.set_contents("memory pids\n")
    group = Cgroup(find_delegated("/cg", "/own"), 42, 1000, None)
    assert [fs.get_object(f"/cg/sandboxrun-42/{name}").contents for name in ("memory.max", "cgroup.procs")] == [
        "1000",
        "42",
    ]
    fs.create_file("/cg/sandboxrun-42/memory.events", contents="oom 1\noom_kill 1\n")
    assert group.exceeds_memory(1000)
