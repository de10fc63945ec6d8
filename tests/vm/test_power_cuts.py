"""Power cuts during a promotion. One guest lands a run on a logged disk, and a second recovers from many cuts of it."""

import json
import random
import sys
from collections import Counter

import pytest

from tests.vm import disk_log, guest

pytestmark = pytest.mark.vm

POWER = f"as_user {sys.executable} -m tests.vm.inside.power"
MEGABYTES = 320  # of each filesystem; XFS takes no less than 300
EARLY_CUTS, CUTS = 2, 9  # before the journal is written, and from then on


def mounting(disk, count):
    """The state folder is under /mnt/second, which is a filesystem of its own if the disk has two."""
    return "".join(
        f"mkdir -p {place}; mount -o loop,offset={number * MEGABYTES}M,sizelimit={MEGABYTES}M {disk} {place}\n"
        for number, place in enumerate(["/mnt", "/mnt/second"][:count])
    )


def cut_and_recover(kernel, folder, filesystems, landing):
    """Return a row for each cut. The last cut comes just after the report, and spares no unflushed write."""
    blank, share, count = folder / "blank", folder / "share", len(filesystems)
    for number, kind in enumerate(filesystems):
        part = guest.new_disk(folder / f"part-{number}", MEGABYTES, f"mkfs.{kind}", "-q")
        guest.call(
            "dd", f"if={part}", f"of={blank}", "bs=1M", f"seek={number * MEGABYTES}", "conv=sparse", "status=none"
        )
    guest.call("truncate", "-s", f"{count * MEGABYTES + 1}M", blank)
    guest.call("cp", blank, folder / "disk")
    script = f"{mounting('/dev/vdb', count)}mkdir -p /mnt/second; chown user: /dev/vdb /mnt /mnt/second\n"
    drive = disk_log.logged_drive(folder / "disk", folder / "log")
    guest.run(kernel, f"{script}{POWER} land {landing}", share, timeout=300, disks=[drive])

    entries = disk_log.read_entries(folder / "log")
    marks = {entry[1][6:].rstrip(b"\0"): at for at, entry in enumerate(entries) if entry and entry[1][:6] == b"mark: "}
    moments = random.choices(range(marks[b"ended"], marks[b"journal"]), k=EARLY_CUTS)
    moments += [*sorted(random.sample(range(marks[b"journal"], marks[b"reported"]), CUTS)), marks[b"reported"]]
    script = ""
    for number, moment in enumerate(moments):
        share_kept = 0 if moment == marks[b"reported"] else random.random()
        image = share / f"{number}.img"
        disk_log.write_remains(blank, entries[:moment], image, lambda kept=share_kept: random.random() < kept)
        script += f"{mounting(f'/share/{image.name}', count)}{POWER} recover {number}; umount -R /mnt\n"
        script += "btrfs device scan --forget\n" * ("btrfs" in filesystems)  # or it refuses an older copy of the disk
    guest.run(kernel, script, share, timeout=600)
    rows = [json.loads((share / f"{number}.json").read_text()) for number in range(len(moments))]
    print(Counter((row["state"][:7], "journal" * row["journal"], "mixed" * row["mixed"]) for row in rows))
    return rows


@pytest.mark.parametrize(
    ("filesystems", "workspace", "files", "condition"),
    [
        ("ext4", "overlay", 3, "busy"),
        ("ext4", "overlay", 80, "quiet"),
        ("xfs", "copy", 3, "quiet"),
        ("xfs", "overlay", 80, "busy"),
        ("btrfs", "overlay", 3, "quiet"),
        ("ext4+xfs", "copy", 80, "busy"),
    ],
)
def test_a_power_cut_leaves_all_or_nothing(kernel, tmp_path, filesystems, workspace, files, condition):
    rows = cut_and_recover(kernel, tmp_path, filesystems.split("+"), f"{workspace} {files} {condition}")
    assert not [row for row in rows if row["problem"] or row["state"] not in ("old", "new")]
    assert rows[-1]["state"] == "new"
    assert any(row["journal"] for row in rows), "no cut fell inside the transaction"


def test_without_syncs_a_power_cut_does_damage(kernel, tmp_path):
    rows = cut_and_recover(kernel, tmp_path, ["ext4"], "overlay 3 unsynced")
    assert any(row["state"].startswith("damaged") for row in rows)
