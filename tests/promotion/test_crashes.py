"""All or nothing, wherever it stops. `pytest -s` prints how many places each test tried."""

import errno
import itertools
import os
from contextlib import nullcontext

import pytest

from sandboxrun.errors import SandboxrunError
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.promotion.landed import landed

from .faults import at_call, disk_full, intercepted, killed_at, killed_before_commit, no_rename_flags
from .fixture import as_ordinary_user

HOMES = ["one filesystem", pytest.param("two filesystems", marks=pytest.mark.slow)]
pytestmark = pytest.mark.parametrize("homes", HOMES, indirect=True)

START = "mkdir gone ro; echo a > a; echo g > gone/g; echo t > t; chmod 555 ro"
COMMAND = (
    "echo new > a; rm -r gone t; mkdir t littered; ln -s a t/l; chmod 500 t; echo n > littered/n; "
    "chmod 755 ro; echo r > ro/r; chmod 0 ro/r; chmod 550 ro"
)
LITTER = "echo x > littered/litter"


def fresh(fixture, direction):
    s = fixture(START, COMMAND, LITTER)
    if direction == "undo":
        s.promote()
    return s, getattr(s, direction)


def assert_whole(s):
    """The repository is in one of its two states, the record says which, and the other is still within reach."""
    assert not needs_recovery(s.state)
    if landed(s.run):
        assert s.now() == s.end
        s.undo()
        assert s.now() == s.start
    else:
        assert s.now() == s.start
        assert s.conflicts() == []
        s.promote()
        assert s.now() == s.end


def sweep(request, homes, attempt):
    """As an ordinary user, so that modes matter."""

    def every_call():
        count = next(number for number in itertools.count() if not attempt(number))
        assert count > 10
        os.write(1, f"\n{request.node.name}: {count} calls".encode())

    as_ordinary_user(homes, every_call)


def recover_cleanly(s):
    recovery = s.recover()
    if recovery:
        assert (recovery.run, recovery.spared) == (s.run, ())
        assert recovery.finished == (bool(landed(s.run)) != recovery.undoing)
    assert_whole(s)


@pytest.mark.parametrize("direction", ["promote", "undo"])
def test_killed_at_each_call(request, homes, fixture, direction):
    def attempt(number):
        s, action = fresh(fixture, direction)
        killed = killed_at(number, action)
        recover_cleanly(s)
        return killed

    sweep(request, homes, attempt)


@pytest.mark.parametrize("direction", ["promote", "undo"])
def test_disk_full_at_each_call(request, homes, fixture, direction):
    def attempt(number):
        s, action = fresh(fixture, direction)
        before, hook = s.now(), at_call(number, disk_full)
        try:
            with intercepted(hook):
                action()
        except SandboxrunError as error:
            assert "No space left" in error.message and "free some space" in error.hint
            assert s.now() == before and not needs_recovery(s.state)
        else:
            assert bool(landed(s.run)) == (direction == "promote")
        recover_cleanly(s)
        return hook.calls > number

    sweep(request, homes, attempt)


@pytest.mark.parametrize("direction", ["promote", "undo"])
def test_recovery_killed_at_each_call(request, homes, fixture, direction):
    def attempt(number):
        s, action = fresh(fixture, direction)
        killed_before_commit(action)
        killed = killed_at(number, s.recover)
        recover_cleanly(s)
        return killed

    sweep(request, homes, attempt)


def test_recovery_meets_a_full_disk_at_each_call(request, homes, fixture):
    def attempt(number):
        s, action = fresh(fixture, "promote")
        killed_before_commit(action)
        hook = at_call(number, disk_full)
        try:
            with intercepted(hook):
                s.recover()
        except SandboxrunError as error:
            assert "No space left" in error.message and needs_recovery(s.state)
            s.recover()
        assert s.now() == s.start
        s.promote(overwrite=True)  # the note that explains the new ctimes may not have been written
        assert s.now() == s.end
        return hook.calls > number

    sweep(request, homes, attempt)


@pytest.mark.parametrize("filesystem", [nullcontext, lambda: intercepted(no_rename_flags)], ids=["local", "nfs"])
def test_one_edit_killed_at_each_call(request, homes, fixture, filesystem):
    def attempt(number):
        s = fixture("echo a > a", "echo new > a")
        with filesystem():
            killed = killed_at(number, s.promote)
            recover_cleanly(s)
        return killed

    sweep(request, homes, attempt)


def test_killed_at_each_call_where_folders_cannot_be_renamed(request, homes, fixture):
    def attempt(number):
        s = fixture("mkdir -p d/e f; echo 1 | tee d/a d/e/b f/c", "rm -r d f; echo file > f")
        lower = {os.stat(f"{s.repo}/{name}").st_ino for name in ("d", "d/e", "f")}

        def as_an_overlay(name, arguments):
            for parent, entry in (arguments[:2], arguments[2:4]) if name == "renameat2" else ():
                if os.access(entry, os.F_OK, dir_fd=parent) and os.stat(entry, dir_fd=parent).st_ino in lower:
                    raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

        def promote():
            with intercepted(as_an_overlay):
                s.promote()

        killed = killed_at(number, promote)
        assert killed or landed(s.run)
        recover_cleanly(s)
        return killed

    sweep(request, homes, attempt)
