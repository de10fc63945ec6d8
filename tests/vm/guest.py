"""Booting one of Debian's kernels under QEMU, without KVM and without a network, to run a script there.

The guest has a new ext4 disk as its root. It sees this machine's /usr, its Python and this checkout, all read-only, and
a folder that it may write to at /share. The script runs as root, and `as_user COMMAND` runs one as an ordinary user.
"""

import functools
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.box import ROOT

KERNELS = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}
PACKAGES = ["qemu-system-x86", "busybox-static", "cpio", "kmod", "e2fsprogs", "xfsprogs", "btrfs-progs"]
PACKAGES += ["nfs-kernel-server", "podman", "crun", "bubblewrap"]
SHARED = ["/usr", str(ROOT)] + [sys.base_prefix] * (not Path(sys.base_prefix).is_relative_to("/usr"))
ENV = {"PATH": "/usr/bin:/usr/sbin", "LANG": "C.UTF-8"}
BOOT_MODULES = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "loop"]
HOST_SETTINGS = ["alternatives", "ld.so.cache", "netconfig", "nsswitch.conf", "profile", "protocols", "services"]
# With fixed addresses QEMU translates a library once, not once for each process.
COMMAND_LINE = "console=ttyS0 quiet panic=-1 mitigations=off nokaslr norandmaps init_on_alloc=0 cryptomgr.notests"
INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done # some are for other processors
set -e
/busybox mkdir /new
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /new
/busybox mount --move /dev /new/dev
{mounts}
exec /busybox switch_root /new /bin/sh /start
"""
START = """export PATH=/usr/bin:/usr/sbin LANG=C.UTF-8
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 cgroup /sys/fs/cgroup; mount -t tmpfs run /run
mkdir /dev/pts /dev/shm; mount -t devpts -o ptmxmode=666 pts /dev/pts; mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
chmod 755 / /etc; chmod 1777 /tmp /var/tmp; chown user: /home/user
echo /modprobe > /proc/sys/kernel/modprobe; busybox ip link set lo up; busybox hostname guest
{ sh -e /script < /dev/null 2>&1; echo $? > /share/status; } | cat > /share/output
busybox poweroff -nf
"""
FILES = {
    "start": START,
    "modprobe": '#!/bin/sh\nexec /usr/sbin/modprobe -d /kernel "$@"\n',
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n",
    "etc/group": "root:x:0:\nuser:x:1000:\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
}
PRELUDE = f"""cd {ROOT}
as_user() {{ setpriv --reuid 1000 --regid 1000 --clear-groups env -i PATH=/usr/bin HOME=/home/user LANG=$LANG "$@"; }}
"""


def call(*argv, **options):
    return subprocess.run(argv, env=ENV, check=True, stdout=subprocess.PIPE, timeout=600, **options).stdout


def missing_packages():
    if not shutil.which("dpkg-query"):
        return PACKAGES
    rows = call("dpkg-query", "-Wf", "${db:Status-Status} ${Package}\n", text=True).splitlines()
    return [name for name in PACKAGES if f"installed {name}" not in rows]


@functools.cache
def unpacked(kernel):
    """The folder of a kernel's package, which is downloaded once and never installed."""
    folder = ROOT / ".tools/kernels" / kernel
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            package = call("apt-cache", "depends", KERNELS[kernel], text=True).split("Depends:")[1].split()[0]
            subprocess.run(["apt-get", "download", "-qq", package], cwd=draft, check=True, timeout=600)
            call("dpkg", "-x", *Path(draft).glob("*.deb"), f"{draft}/files")
            call("depmod", "-b", f"{draft}/files", *os.listdir(f"{draft}/files/lib/modules"))
            os.rename(f"{draft}/files", folder)
    return folder.resolve()


def new_disk(path, megabytes, *mkfs):
    with open(path, "wb") as disk:
        disk.truncate(megabytes << 20)
    call(*mkfs, path)
    return path


def run(kernel, script, share, *, timeout, disks=(), folders=()):
    """Return the script's output, and fail unless it succeeds. `disks` are values for -drive, from /dev/vdb on."""
    call(sys.executable, "-m", "compileall", "-q", ROOT / "sandboxrun", ROOT / "tests")  # the guest cannot cache them
    share.mkdir(exist_ok=True)
    share.chmod(0o777)
    (share / "status").write_text("none")
    (share / "output").write_text("")
    mounts = {"/kernel": unpacked(kernel), "/share": share} | {str(path): path for path in (*SHARED, *folders)}
    with tempfile.TemporaryDirectory() as work:
        argv = ["qemu-system-x86_64", "-accel", "tcg", "-m", "2048", "-nodefaults", "-display", "none", "-no-reboot"]
        argv += ["-serial", f"file:{share}/console", "-append", COMMAND_LINE]
        argv += ["-kernel", *unpacked(kernel).glob("boot/vmlinuz-*"), "-initrd", _initrd(kernel, Path(work), mounts)]
        for drive in (f"file={_root_disk(Path(work), script, mounts)},format=raw,cache=unsafe", *disks):
            argv += ["-drive", f"{drive},if=virtio"]
        for tag, (place, path) in enumerate(mounts.items()):
            access = "off" if place == "/share" else "on"
            argv += ["-virtfs", f"local,path={path},mount_tag=t{tag},security_model=none,readonly={access}"]
        try:
            subprocess.run(argv, env=ENV, stdin=subprocess.DEVNULL, check=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            (share / "status").write_text(f"none after {timeout} s")
    status, output, console = ((share / name).read_text(errors="replace") for name in ("status", "output", "console"))
    assert status == "0\n", f"the guest's exit status is {status}\n{output}\n{console[-2000:]}"
    return output


def _initrd(kernel, work, mounts):
    (top := work / "initrd").mkdir()
    (top / "modules").mkdir()
    (top / "dev").mkdir()
    version = os.listdir(unpacked(kernel) / "lib/modules")[0]
    steps = call("modprobe", "-d", unpacked(kernel), "-S", version, "-a", "--show-depends", *BOOT_MODULES, text=True)
    modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
    for number, module in enumerate(modules):
        with (lzma.open if module.endswith(".xz") else open)(module, "rb") as content:
            (top / f"modules/{number:02}.ko").write_bytes(content.read())
    lines = [
        f"/busybox mount -t 9p -o trans=virtio,msize=512000{'' if place == '/share' else ',ro,cache=loose'} "
        f"t{tag} /new{place}"
        for tag, place in enumerate(mounts)
    ]
    (top / "init").write_text(INIT.format(mounts="\n".join(lines)))
    (top / "init").chmod(0o755)
    shutil.copy("/bin/busybox", top)
    (work / "initrd.img").write_bytes(call("sh", "-c", "find . | cpio --quiet -oH newc", cwd=top))
    return work / "initrd.img"


def _root_disk(work, script, mounts):
    top = work / "root"
    for folder in ("dev", "etc", "home/user", "mnt", "proc", "root", "run", "sys", "tmp", "var/tmp", *mounts):
        (top / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (top / name).symlink_to(f"usr/{name}")
    call("cp", "-a", *(f"/etc/{name}" for name in HOST_SETTINGS), top / "etc")
    for name, text in (FILES | {"script": PRELUDE + script}).items():
        (top / name).write_text(text)
    (top / "modprobe").chmod(0o755)
    return new_disk(work / "root.img", 4096, "mkfs.ext4", "-q", "-d", top)
