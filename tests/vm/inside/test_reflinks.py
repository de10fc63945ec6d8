"""Runs on a filesystem that has reflinks."""

import os
import re

from tests.support.box import snapshot


def extents(box, path):
    """The place on the disk and the flags of each of a file's extents."""
    return re.findall(r"(?m)^ *\d+: +\d+\.\. *\d+: +(\d+)\.\..* (\S+)$", box.sh(f"/usr/sbin/filefrag -sv {path}"))


def test_a_copy_shares_its_extents_and_a_write_to_it_stays_private(make_box):
    box, content = make_box("--workspace", "copy"), os.urandom(4 << 20)
    box.write({"bots/big": content, "bots/edited": content})
    process = box.paused("echo x | dd of=bots/edited conv=notrunc status=none")
    (copy,) = box.state.glob("repos/*/runs/*/files/bots/big")
    assert (shared := extents(box, copy)) == extents(box, "bots/big")
    assert shared and all("shared" in flags for _, flags in shared)
    assert (box.repo / "bots/edited").read_bytes() == content
    assert box.finish(process, "go\n").code == 0
    assert (box.repo / "bots/edited").read_bytes() == b"x\n" + content[2:]


def test_a_run_lands_and_is_undone(each):
    before = snapshot(each.repo)
    each.lands("echo x >> main.go; mv bots/old bots/new; git commit -qm x main.go", None)
    assert each.read("bots/new/sub/deep.txt") == "deep\n" and each.sh("git log -1 --format=%s") == "x\n"
    assert each.cli("undo", "last").code == 0 and snapshot(each.repo) == before
