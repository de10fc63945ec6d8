"""Runs on other filesystems than ext4, and under a delegated cgroup, as an ordinary user."""

import pytest

pytestmark = pytest.mark.vm

# With two versions of the protocol the mounts are two clients, which share no cache and no locks, like two machines.
NFS = """
mkdir -p /export /var/lib/nfs/v4recovery /mnt/here /mnt/there; touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab
chown user: /export; /modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd
exportfs -o rw,fsid=0,no_subtree_check 127.0.0.1:/export
rpc.mountd -N 2 -N 3; rpc.nfsd -N 3 --grace-time 10 --lease-time 10
mount -t nfs4 -o vers=4.2 127.0.0.1:/ /mnt/here; mount -t nfs4 -o vers=4.1 127.0.0.1:/ /mnt/there
"""
DELEGATION = """
cd /sys/fs/cgroup; mkdir -p user/shell; chown -R user: user
for group in . user; do echo +memory +pids > $group/cgroup.subtree_control; done
echo $$ > user/shell/cgroup.procs; cd - > /dev/null
"""


def test_nfs(passes):
    passes(f"{NFS}as_user $PYTEST --basetemp /mnt/here/tests tests/vm/inside/test_nfs.py")


@pytest.mark.parametrize("kind", ["xfs", "btrfs"])
def test_reflinks(passes, kind):
    mount = f"truncate -s 1G /disk; mkfs.{kind} -q /disk; mount -o loop /disk /mnt; chown user: /mnt"
    passes(f"{mount}\nas_user $PYTEST --basetemp /mnt/tests tests/vm/inside/test_reflinks.py")


def test_delegated_cgroup(passes):
    passes(f"{DELEGATION}as_user $PYTEST tests/vm/inside/test_cgroup.py")
