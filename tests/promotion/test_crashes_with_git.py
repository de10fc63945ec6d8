"""A landing that merges a file and moves references, killed at each call. Files and references stay together."""

import itertools
import os
import shutil

import pytest

from sandboxrun.agents.access import agent_secrets
from sandboxrun.caller import Caller
from sandboxrun.pipeline.apply import ApplyOptions, apply_run
from sandboxrun.pipeline.kept import describe_runs
from sandboxrun.pipeline.undo import undo_run
from tests.support.box import snapshot

from .faults import intercepted, killed_at

COMMAND = "sed -i 1s/1/agent/ list; git commit -qam agent; git switch -qc feature"
GIT = "git for-each-ref; cat .git/HEAD; git ls-files --stage; find .git -name '*.lock' -o -name 'sandboxrun*'"


@pytest.mark.parametrize("direction", ["apply", pytest.param("undo", marks=pytest.mark.slow)])
def test_killed_at_each_call(request, box, direction):
    def caller():
        return Caller(str(box.repo), box.env, agent_secrets)

    def state():
        return snapshot(box.repo), box.sh(GIT)

    actions = {"apply": lambda: apply_run(caller(), "last", ApplyOptions()), "undo": lambda: undo_run(caller(), "last")}
    box.sh("seq 9 > list; git add list; git commit -qm list; rm -r .git/hooks")
    assert box.run(COMMAND, None, ["--review"]).code == 121
    box.sh("sed -i 9s/9/user/ list")
    states = {"undo": state()}
    assert actions["apply"]().merged == ("list",)
    states["apply"], other = state(), "undo" if direction == "apply" else "apply"
    assert "agent" in box.read("list") and "feature" in states["apply"][1]
    if direction == "apply":
        actions["undo"]()
    for number in itertools.count():
        was_killed = killed_at(number, actions[direction])
        has_landed = describe_runs(caller(), everywhere=False, limit=1)[0][0].status == "promoted"  # this recovers
        assert state() == states["apply" if has_landed else "undo"], number
        if has_landed == (direction == "apply"):
            assert actions[other]().exit_code == 0 and state() == states[other]
        if not was_killed:
            break
    assert number > 30
    os.write(1, f"\n{request.node.name}: {number} calls".encode())


def test_a_lock_that_a_killed_git_left_is_cleared(box):
    box.sh("seq 9 > list; git add list; git commit -qm list")
    before = snapshot(box.repo), box.sh(GIT)
    script = 'case "$*" in *update-ref*land*) : > .git/refs/heads/main.lock; kill -9 $PPID; exit 1;; esac'
    box.write({"bin/git": f'#!/bin/sh\n{script}\nexec {shutil.which("git")} "$@"\n'}, box.root)
    (box.root / "bin/git").chmod(0o755)
    assert box.run(COMMAND, None, env={"PATH": f"{box.root}/bin:{box.env['PATH']}"}).code == -9
    assert "rolled back" in box.cli("runs").err and (snapshot(box.repo), box.sh(GIT)) == before
    assert box.cli("apply", "last").code == 0 and box.sh("git branch --show-current") == "feature\n"


def test_head_is_synced_before_it_is_replaced(box):
    synced = []
    assert box.run("git switch -qc feature", None, ["--review"]).code == 121
    with intercepted(lambda name, given: name == "fsync" and synced.append(os.readlink(f"/proc/self/fd/{given[0]}"))):
        apply_run(Caller(str(box.repo), box.env, agent_secrets), "last", ApplyOptions())
    assert f"{box.repo}/.git/HEAD.lock" in synced
    assert (
        box.sh("git branch --show-current; git fsck; git switch -q -; git branch --show-current") == "feature\nmain\n"
    )
