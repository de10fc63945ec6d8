import ctypes
import os
import struct

import pytest

from sandboxrun.errors import HostError, SandboxrunError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.linux import libc
from sandboxrun.promotion.landed import landed

from .faults import intercepted, no_rename_flags
from .fixture import NOBODY, as_ordinary_user, forked, sh

START = "mkdir -p d/e; echo a > a; echo b > d/b; echo c > d/e/c; ln -s a l"
COMMANDS = {
    "edit": "echo new >> a; echo new >> d/e/c",
    "add": "echo n > n; mkdir -p x/y x/empty; echo z > x/y/z; ln -s ../a x/l",
    "delete": "rm -r d l a",
    "delete inside": "rm -r d/e",
    "retype": "rm -r a d l; mkdir a l; echo x > a/x; echo d > d",
    "folder to link": "rm -r d; ln -s /etc d; ln -sfn d l",
    "modes": "chmod 755 a; chmod 700 d",
    "closed": "mkdir -p x/y; echo z > x/y/z; chmod 0 x/y/z x/y a; chmod 500 x; echo n > d/n; chmod 0 d",
    "names": "echo x > \"$(printf 'caf\\351')\"; mkdir \"$(printf '\\377')\"; echo y > d-x",
}


def round_trip(s):
    for _ in range(2):
        assert s.conflicts() == []
        s.promote()
        assert s.now() == s.end and landed(s.run) == tuple(s.changes)
        assert s.undo() == tuple(s.changes)
        assert s.now() == s.start and landed(s.run) == ()
    assert os.listdir(s.state) == []


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_changes_land_and_can_be_undone_and_landed_again(fixture, command):
    round_trip(fixture(START, command))


@pytest.mark.parametrize(
    ("start", "command"),
    [
        (START, COMMANDS["closed"]),
        (f"{START}; chmod 555 d/e d", "chmod u+w d/e; echo n > d/e/n; rm d/e/c; chmod u-w d/e; echo x >> d/b"),
        (f"{START}; chmod 0 d/b; chmod 555 d/e d", "chmod -R u+w d; rm -rf d"),
        (f"{START}; chmod 0 d/e d", "chmod 700 d d/e; echo x >> d/e/c"),
    ],
)
def test_an_ordinary_user_gets_past_modes_as_the_run_did(homes, fixture, start, command):
    as_ordinary_user(homes, lambda: round_trip(fixture(start, command)))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_filesystem_without_rename_flags_works(fixture, command):
    with intercepted(no_rename_flags):
        round_trip(fixture(START, command))


def test_a_failing_record_rolls_back_from_a_complete_repository(fixture):
    s = fixture(START, COMMANDS["retype"])

    def record():
        assert s.read("a/x") == "x\n" and landed(s.run) == ()
        raise SandboxrunError("no audit trail")

    with pytest.raises(SandboxrunError, match="no audit trail"):
        s.promote(record=record)
    assert s.now() == s.start
    round_trip(s)


def test_progress_counts_up_to_its_total(fixture):
    seen = []
    fixture(START, COMMANDS["edit"]).promote(progress=lambda *step: seen.append(step))
    assert seen == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_what_no_change_names_stays_behind(fixture):
    s = fixture(START, "mkdir n; echo x > n/x; rm a", "mkdir n/.git; echo x > n/.git/HEAD; mknod a c 0 0; echo x > b")
    round_trip(s)
    assert s.read(f"{s.files}/n/.git/HEAD") == "x\n"


@pytest.mark.parametrize("damage", ["rm a", "echo longer >> a", "rm a; ln -s /etc/hostname a"])
def test_staged_content_that_was_altered_does_not_land(fixture, damage):
    s = fixture(START, COMMANDS["edit"], damage)
    with pytest.raises(HostError, match="missing or was altered"):
        s.promote()
    assert s.now() == s.start


def test_special_bits_attributes_and_hard_links_do_not_land(fixture):
    s = fixture(START, "mkdir n; echo x > n/x; ln n/x n/y; echo s > s; chmod 6555 s; chmod 3755 n", "ln s stays")
    for path in ("n", "n/x"):
        os.setxattr(f"{s.files}/{path}", "user.overlay.origin", b"y")
    s.promote()
    assert s.now() == s.end
    for path in ("n", "n/x", "n/y", "s"):
        status = os.stat(f"{s.repo}/{path}")
        assert not status.st_mode & 0o7000 and os.listxattr(f"{s.repo}/{path}") == []
        assert path == "n" or status.st_nlink == 1


def acl(user):
    entries = [(1, 6, -1), (2, 4, user), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_a_modified_file_keeps_the_hosts_attributes(fixture):
    s = fixture(START, "echo new > a")
    for root, user in ((s.repo, 1), (s.files, 2)):
        os.setxattr(f"{root}/a", "system.posix_acl_access", acl(user))
        os.setxattr(f"{root}/a", f"user.{user}", b"y")
    s.promote(overwrite=True)
    assert sorted(os.listxattr(f"{s.repo}/a")) == ["system.posix_acl_access", "user.1"]
    assert os.getxattr(f"{s.repo}/a", "system.posix_acl_access") == acl(1)


def test_owners_come_from_the_file_replaced_or_the_parent(fixture):
    owners = ("1:2", "3:4") if os.geteuid() == 0 else (f"{os.geteuid()}:{os.getegid()}",) * 2
    s = fixture(START, "echo new > a; mkdir d/n; echo x > d/n/x; ln -s x d/n/l")
    s.host(f"chown {owners[0]} a; chown {owners[1]} d; chmod g+s d")
    s.promote(overwrite=True)
    found = [os.lstat(f"{s.repo}/{path}") for path in ("a", "d/n", "d/n/x", "d/n/l")]
    assert [f"{status.st_uid}:{status.st_gid}" for status in found] == [owners[0], *[owners[1]] * 3]
    assert [status.st_mode & 0o7000 for status in found] == [0, 0o2000, 0, 0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_users_folder_is_an_error_that_changes_nothing(homes, fixture):
    s = fixture(START, COMMANDS["edit"])
    sh(f"chown -R {NOBODY}:{NOBODY} {' '.join(homes)}; chown 0 d/e", s.repo)

    def attempt():
        with pytest.raises(HostError, match="'d/e/c': Permission denied") as caught:
            s.promote(overwrite=True)
        assert "owner and mode" in caught.value.hint and s.now() == s.start

    as_ordinary_user(homes, attempt)
    assert s.read(f"{s.files}/a") == "a\nnew\n"


def test_a_sparse_file_stays_sparse(fixture):
    s = fixture(":", ":", "echo x > big; truncate -s 1T big; echo y >> big; truncate -s +1M big")
    size = os.stat(f"{s.files}/big").st_size
    s.promote([Change("big", None, Entry("file", 0o644, size, "unread"))])
    with open(f"{s.repo}/big", "rb") as file:
        assert (os.pread(file.fileno(), 2, 0), os.pread(file.fileno(), 2, 1 << 40)) == (b"x\n", b"y\n")
        assert os.fstat(file.fileno()).st_size == size and os.fstat(file.fileno()).st_blocks < 10_000


def test_a_path_that_exceeds_path_max_with_its_root(fixture):
    deep = "/".join(["x" * 203] * 20)
    s = fixture(f"mkdir -p {deep}; echo a > {deep}/a", f"echo new > {deep}/a; echo n > {deep}/n")
    round_trip(s)
    with Tree(s.repo) as repo:
        assert repo.read(f"{deep}/a", 10) == b"a\n"


def test_a_mount_inside_the_repository(fixture):
    def private_mounts():
        user, group = os.geteuid(), os.getegid()
        libc.call("unshare", 0x20000 | (0x10000000 if user else 0))  # CLONE_NEWNS, CLONE_NEWUSER
        if user:
            for name, line in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(line)
        libc.call("mount", None, b"/", None, ctypes.c_ulong(0x44000), None)  # MS_REC | MS_PRIVATE

    def bind(s):
        libc.call("mount", f"{s.repo}/d/e".encode(), f"{s.repo}/d/e".encode(), None, ctypes.c_ulong(0x1000), None)

    def edit():
        private_mounts()
        s = fixture(START, "echo new > a; echo new > d/e/c; mkdir d/e/n")
        bind(s)
        round_trip(s)

    def delete():
        private_mounts()
        s = fixture(START, "rm -r d")
        bind(s)
        with pytest.raises(HostError, match="mount point"):
            s.promote()
        assert s.now() == s.start

    assert forked(edit) == forked(delete) == 0
