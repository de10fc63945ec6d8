"""The guest's part of the power cuts: `land` makes one promotion, and `recover` examines what a cut left of it."""

import json
import mmap
import os
import pickle
import random
import sys
import threading
import time
from pathlib import Path

from tests.support.box import Box, snapshot

SAVED = Path("/share/states.pickle")
GIT = """git for-each-ref; cat .git/HEAD; git ls-files --stage; git fsck --no-dangling
find .git -name '*.lock' -o -name 'sandboxrun*'"""
USERS_WORK = "echo edited >> README.md; echo staged > staged; git add staged; echo draft > draft"
COMMAND = """for file in data/*; do seq 3000 >> $file; done
git commit -qm agent data; git switch -qc feature
rm -r bots/old; chmod +x src/app.py; mkdir -p new/sub; seq 9000 > new/sub/file; ln -sf main.go link"""
NO_SYNCS = """from sandboxrun.linux import libc
os.fsync = os.fdatasync = lambda fd: None
libc.call = lambda name, *rest, call=libc.call: 0 if name == 'syncfs' else call(name, *rest)"""


def state_of(box):
    return snapshot(box.repo), box.sh(f"set +e; exec 2>&1; {GIT}; true")


def has_journal(box):
    return any(box.state.glob("repos/*/journal.json"))


def mark(text):
    """Put a mark in the disk's log, by writing to its last block, which no filesystem uses. This flushes nothing."""
    with open(os.open("/dev/vdb", os.O_WRONLY | os.O_DIRECT), "wb") as disk, mmap.mmap(-1, 4096) as block:
        block.write(f"mark: {text}".encode())
        os.pwrite(disk.fileno(), block, disk.seek(-4096, os.SEEK_END))


def sync_often(path):
    """Act as another program would, whose syncs make the filesystem commit our renames at any point."""
    with open(path, "wb", buffering=0) as file:
        while True:
            file.write(b"x")
            os.fsync(file.fileno())
            time.sleep(random.uniform(0, 0.03))


def land(workspace, files, condition):
    box = Box(Path("/mnt/box"), "--workspace", workspace)
    box.state = Path("/mnt/second/state")
    box.env["SANDBOXRUN_STATE_DIR"] = str(box.state)
    box.write({f"data/{number}": f"{number}\n" for number in range(int(files))})
    box.sh(f"ln -s README.md link; git add data link; git commit -qm data; {USERS_WORK}")
    old, launcher = state_of(box), box.launcher
    if condition == "unsynced":
        box.launch_after(NO_SYNCS)
    os.sync()
    process = box.paused(COMMAND, policy=None)

    if condition != "quiet":
        threading.Thread(target=sync_often, args=["/mnt/other"], daemon=True).start()
    mark("ended")
    process.stdin.write("go\n")
    process.stdin.flush()
    deadline = time.monotonic() + 100
    while not has_journal(box):
        assert process.poll() is None and time.monotonic() < deadline, box.finish(process).err
        time.sleep(0.01)
    mark("journal")
    result = box.finish(process)
    mark("reported")
    assert (result.report["outcome"], result.report["workspace"]) == ("promoted", workspace), result.err
    box.launcher = launcher
    SAVED.write_bytes(pickle.dumps((box, {"old": old, "new": state_of(box)})))


def damage(found, states):
    """Describe how what was found differs from the nearer of the states."""
    files = min(({path for path, _ in found[0].items() ^ state[0].items()} for state in states.values()), key=len)
    lines = min((set(found[1].splitlines()) - set(state[1].splitlines()) for state in states.values()), key=len)
    return f"damaged: files {sorted(files)[:5]}, git {sorted(lines)[:5]}"


def recover(name):
    box, states = pickle.loads(SAVED.read_bytes())

    def verdict():
        found = state_of(box)
        return next((which for which, state in states.items() if state == found), damage(found, states))

    (box.root / "report.json").unlink(missing_ok=True)  # the cut may have left it empty
    row = {"mixed": verdict() not in states, "journal": has_journal(box), "problem": ""}
    results = [box.cli("runs")]
    row["state"] = verdict()
    if row["state"] == "new" or (row["state"] == "old" and row["journal"]):  # the other state must still be in reach
        action, other = ("undo", "old") if row["state"] == "new" else ("apply", "new")
        results.append(box.cli(action, "last"))
        row["problem"] = "" if verdict() == other else f"after {action}: {verdict()}"
    row["problem"] += "".join(result.err for result in results if result.code)
    Path(f"/share/{name}.json").write_text(json.dumps(row))


if __name__ == "__main__":
    {"land": land, "recover": recover}[sys.argv[1]](*sys.argv[2:])
