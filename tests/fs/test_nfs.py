"""The code for NFS, on a local filesystem that is taken for it. tests/vm runs it against a real server."""

import os
import struct
import tempfile

import pytest

from sandboxrun.fs import clock, nfs
from sandboxrun.fs.tree import Tree

AS_NFS = "import sandboxrun.fs.nfs as nfs; nfs.is_nfs = lambda fd: True"
REMNANT = ".nfs" + "0" * 24


@pytest.fixture
def as_nfs(monkeypatch):
    monkeypatch.setattr(nfs, "is_nfs", lambda fd: True)


def test_a_folders_lock_is_the_same_wherever_the_export_is_mounted(as_nfs, tmp_path):
    for folder in ("here/a", "here/b", "there/a", "there/b"):
        (tmp_path / folder).mkdir(parents=True)
    nfs.share_folder_locks(str(tmp_path / "here"))
    os.link(tmp_path / "here/nfs-folder-locks", tmp_path / "there/nfs-folder-locks")
    with (
        nfs.locked_on_server(f"{tmp_path}/here/a", wait=False),
        nfs.locked_on_server(f"{tmp_path}/there/b", wait=False),
        pytest.raises(BlockingIOError),
    ):
        nfs.locked_on_server(f"{tmp_path}/there/a", wait=False).__enter__()


def test_a_remnant_is_neither_seen_nor_landed(box):
    box.write({REMNANT: "secret"})
    box.launch_after(AS_NFS)
    result = box.lands(f"cat .nfs* || true; echo x | tee bots/a > bots/{REMNANT}")
    assert result.out == "" and box.has("bots/a") and not box.has(f"bots/{REMNANT}") and box.has(REMNANT)


def test_files_are_deleted_by_way_of_another_folder(as_nfs, tmp_path):
    (tmp_path / "top/sub").mkdir(parents=True)
    for name in ("kept", "top/a", "top/sub/b"):
        (tmp_path / name).touch()
    (tmp_path / "top/link").symlink_to(tmp_path)
    with Tree(str(tmp_path)) as tree:
        nfs.delete_files(tree, "top")
    assert {path.name for path in tmp_path.rglob("*")} == {"kept", "top", "sub"}


def test_an_acl_keeps_only_what_stands_for_the_mode(tmp_path, monkeypatch):
    def entry(who, flags=0):
        return struct.pack(">4I", 0, flags, 3, len(who)) + who + bytes(-len(who) % 4)

    monkeypatch.setattr(nfs, "ACL", "user.acl")
    os.setxattr(tmp_path, "user.acl", b"\0\0\0\3" + entry(b"eve@x") + entry(b"OWNER@") + entry(b"EVERYONE@", 11))
    nfs.clear_acl(str(tmp_path))
    assert os.getxattr(tmp_path, "user.acl") == b"\0\0\0\1" + entry(b"OWNER@")


def test_a_run_starts_at_the_time_of_a_server_whose_clock_is_behind(as_nfs, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as repo:
        monkeypatch.setattr(clock, "stamp", {repo: 1, str(tmp_path): 2}.get)
        assert clock.stamp_for(repo, str(tmp_path)) == 1
