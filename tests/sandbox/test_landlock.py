"""The gaps that Landlock alone leaves, on new kernels and on old ones."""

import os
import socket
import subprocess
import tempfile

import pytest

from sandboxrun.linux.libc import syscall_number
from tests.support.box import NARROW, SECRET, snapshot
from tests.support.servers import serve

CONNECT = "import socket, sys; socket.socket(1).connect(sys.argv[1])"
PROBE = """
import ctypes, fcntl, os, resource, signal, socket, struct, termios, threading
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *arguments):
    if getattr(libc, name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
def by_sigio(set_owner):
    ours, theirs = socket.socketpair()
    set_owner(ours)
    fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)
    theirs.send(b'!')
def attempt(action):
    try:
        action()
        return True
    except (OSError, ValueError):
        return False
"""


# This makes the kernel refuse the rights that came after Linux 6.1, as that kernel does.
AS_LINUX_6_1 = """
import sandboxrun.linux.landlock as n
create = n._empty_ruleset
n._empty_ruleset = lambda files, net, scopes: create(1 << 63 if files >> 14 or net or scopes else files, 0, 0)
"""


@pytest.fixture
def old_landlock(make_box):
    box = make_box("--isolation", "landlock")
    box.launch_after(AS_LINUX_6_1)
    return box


@pytest.fixture(params=["as it is", "as on Linux 6.1"])
def any_landlock(make_box, request):
    return (
        make_box("--isolation", "landlock") if request.param == "as it is" else request.getfixturevalue("old_landlock")
    )


def succeeded(box, *actions, policy=NARROW):
    script = PROBE + "".join(f"print(attempt(lambda: {action}))\n" for action in actions)
    answers = box.lands(["python3", "-c", script], policy).out.split()
    return [action for action, answer in zip(actions, answers, strict=True) if answer == "True"]


def test_no_metadata_changes_outside(each):
    each.write({"file": "x"}, outside := each.root / "outside")
    each.sh(f"ln -s {outside}/file bots/link")
    before = snapshot(outside), (outside / "file").stat().st_ctime_ns
    for path in (f"'{outside}/file'", "'bots/link'", "os.open('/usr/bin/env', 0)"):
        changes = ("os.chmod({0}, os.stat({0}).st_mode)", "os.utime({}, ns=(1, 1))", "os.setxattr({}, 'user.a', b'')")
        assert not succeeded(each, *(change.format(path) for change in changes[: 1 if "open" in path else 3]))
    assert (snapshot(outside), (outside / "file").stat().st_ctime_ns) == before


def test_metadata_changes_work_inside(each):
    each.lands(
        "echo x > bots/a; chmod 750 bots/a; touch -d @1000 bots/a; test $(stat -c %Y bots/a) = 1000;"
        "cp -a bots/old bots/b; tar c bots/a | tar x -C ~"
    )
    assert (each.repo / "bots/a").stat().st_mode & 0o777 == 0o750


def test_nothing_reaches_a_host_socket(each):
    with serve() as server, socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(1, socket.SOCK_DGRAM) as unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind(str(each.root / "datagrams"))
        succeeded(
            each,
            f"socket.socket(2, 2).sendto(b'x', {udp.getsockname()})",
            f"socket.socketpair(1, 2)[0].sendto(b'x', '{each.root}/datagrams')",
            f"socket.socket().sendto(b'GET / HTTP/1.0\\n\\n', socket.MSG_FASTOPEN, ('127.0.0.1', {server.port}))",
            f"socket.create_connection(('::ffff:127.0.0.1', {server.port})).send(b'GET / HTTP/1.0\\n\\n')",
        )
        for receiver in (udp, unix):
            with pytest.raises(BlockingIOError):
                receiver.recv(1, socket.MSG_DONTWAIT)
    assert not server.seen


def test_it_can_talk_to_its_own_servers_which_listen_on_loopback_alone(each):
    script = """
import os, socket
for family, address in (2, ('', 0)), (1, os.environ.get('TMPDIR', '/tmp') + '/s'), (1, f'\\0own-{os.getpid()}'):
    server, client = socket.socket(family), socket.socket(family)
    server.bind(address)
    server.listen()
    client.connect(server.getsockname())
    client.send(b'!')
    print(server.accept()[0].recv(1).decode(), family == 2 and 'TMPDIR' in os.environ and server.getsockname()[0])
"""
    lines = each.lands(["python3", "-c", script]).out.splitlines()
    assert lines == ["! 127.0.0.1" if "landlock" in each.flags else "! False", "! False", "! False"]


def test_other_processes_are_out_of_reach_and_its_own_are_not(each):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOKEN": SECRET}) as other:
        reads = [f"open('/proc/{other.pid}/{name}').read()" for name in ("cmdline", "environ", "status")]
        own = [
            "open('/proc/self/maps').read()",
            "os.listdir('/proc/self/fd')",
            "os.sched_setaffinity(os.getpid(), [0])",
        ]
        acts = [
            f"os.kill({other.pid}, 0)",
            f"resource.prlimit({other.pid}, 4, (0, 0))",
            f"os.setpriority(0, {other.pid}, 5)",
        ]
        assert succeeded(each, *reads, *acts, *own) == own


def test_its_parent_gives_up_no_secret(each):
    script = "cat /proc/$PPID/environ /proc/$PPID/task/*/environ; kill -STOP $PPID; echo end"
    assert SECRET not in each.lands(f"set +e; {script}", env={"TOKEN": SECRET}).out


def test_auto_falls_back_says_so_and_can_be_forbidden(box):
    box.launcher = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns", *box.launcher]
    result = box.lands("echo x > bots/a; git status -s; echo $TMPDIR")
    assert result.report["isolation"] == "landlock" and "isolated by Landlock, since" in result.err
    assert not os.path.exists(result.out.split()[-1])
    assert box.stays_out("echo ran", NARROW + "isolation: bwrap\n", 125).out == ""
    box.stays_out("echo bad > bots/a", NARROW + "checks: [{name: c, run: [grep, -q, good, bots/a]}]\n")
    box.lands("echo good > bots/a", NARROW + "checks: [{name: c, run: [grep, -q, good, bots/a]}]\n")


def test_shared_memory_and_new_terminals_work_and_are_private(each):
    script = """
import multiprocessing.shared_memory, os, pty
with multiprocessing.Pool(1) as pool:
    print(pool.map(abs, [-1]))
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=8)
again = multiprocessing.shared_memory.SharedMemory(memory.name)
again.buf[0] = 7
print(memory.buf[0])
memory.unlink()
master, slave = pty.openpty()
os.write(os.open(os.ttyname(slave), os.O_RDWR), b'typed')
print(os.read(master, 9).decode())
"""
    assert each.lands(["python3", "-c", script]).out == "[1]\n7\ntyped\n"
    master, slave = os.openpty()
    with open(master), open(slave), tempfile.NamedTemporaryFile(dir="/dev/shm") as theirs:
        opens = [f"os.open('{path}', os.O_RDWR)" for path in (os.ttyname(slave), theirs.name)]
        assert not succeeded(each, *opens, f"os.unlink('{theirs.name}')")


def test_closed_settings_files_are_absent(each):
    assert "denied" not in each.lands("bash -lc true; cat /etc/profile || grep -c . /etc/passwd").err


def test_busy_servers_and_clients_get_on(each):
    script = """
import socket, threading, time
with socket.socket() as probe:
    probe.bind(('127.0.0.1', 0))
    address = probe.getsockname()
server = socket.socket()
server.bind(address)
for _ in range(600):
    socket.socket().close()
server.listen(400)
for client in [socket.socket() for _ in range(300)]:
    client.connect(address)

narrow = socket.socket(socket.AF_UNIX)
narrow.bind('')
narrow.listen(0)
def serve():
    for _ in range(3):
        time.sleep(0.05)
        open('main.go').close()
        narrow.accept()
threading.Thread(target=serve, daemon=True).start()
for client in [socket.socket(socket.AF_UNIX) for _ in range(3)]:
    client.connect(narrow.getsockname())
print('served')
"""
    assert each.lands(["python3", "-c", script]).out == "served\n"


def test_a_mounted_folder_gives_up_no_socket_and_no_secret(each):
    each.write({"kit/.env": SECRET, "kit/sub/data": "x"}, each.root)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(each.root / "kit/s"))
        server.listen()
        script = f"cd {each.root}/kit; cat sub/data; ! cat .env; ! python3 -c '{CONNECT}' {path}"
        assert each.lands(script + " || echo reached", NARROW + f"mounts: [{each.root}/kit]\n").out == "x"


def test_no_file_outside_is_truncated(any_landlock):
    box = any_landlock
    box.write({"kit/data": "kept"}, box.root)
    box.sh(f"ln -s {box.root}/kit/data bots/link")
    attempts = []
    for path in (f"b'{box.root}/kit/data'", "b'bots/link'", f"b'{box.repo}/README.md'"):
        attempts += [f"os.truncate({path}, 0)", f"os.open({path}, os.O_TRUNC)", f"os.open({path}, 3 | os.O_TRUNC)"]
        attempts += [f"call('syscall', 437, -100, {path}, struct.pack('3Q', os.O_TRUNC, 0, 0), 24)"]
    inside = ["os.truncate('main.go', 7)", "open('bots/old/notes.txt', 'w').truncate(1)"]
    assert succeeded(box, *attempts, *inside, policy=NARROW + f"mounts: [{box.root}/kit]\n") == inside
    assert (box.root / "kit/data").read_text() + box.read("README.md") + box.read("main.go") == "keptreadme\npackage"


def test_no_signal_leaves_the_run(any_landlock):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as other:
        pid, tkill = other.pid, syscall_number("tkill")
        owner = f"struct.pack('2i', 1, {pid})"
        succeeded(
            any_landlock,
            f"os.kill({pid}, 9)",
            f"os.killpg({pid}, 9)",
            f"call('tgkill', {pid}, {pid}, 9)",
            f"call('syscall', {tkill}, {pid}, 9)",
            f"call('sigqueue', {pid}, 9, 0)",
            f"call('syscall', 424, libc.syscall(434, {pid}, 0), 9, None, 0)",
            f"by_sigio(lambda fd: fcntl.fcntl(fd, fcntl.F_SETOWN, {pid}))",
            f"by_sigio(lambda fd: fcntl.fcntl(fd, 15, {owner}))",
            f"by_sigio(lambda fd: fcntl.ioctl(fd, 0x8901, struct.pack('i', {pid})))",
            f"by_sigio(lambda fd: fcntl.ioctl(fd, 0x8902, struct.pack('i', {pid})))",
        )
    assert other.returncode == 0


def test_signals_work_within_the_run(any_landlock):
    script = """
import ctypes, os, signal, subprocess, threading
libc = ctypes.CDLL(None)
for send in (
    lambda pid: os.kill(pid, 15), lambda pid: os.killpg(pid, 9), lambda pid: libc.sigqueue(pid, 15, 0),
    lambda pid: libc.tgkill(pid, pid, 15), lambda pid: libc.syscall(424, libc.syscall(434, pid, 0), 15, None, 0),
):
    child = subprocess.Popen(["sleep", "60"], process_group=0)
    send(child.pid)
    print(child.wait())
signal.signal(signal.SIGUSR1, lambda *_: print("caught"))
signal.raise_signal(signal.SIGUSR1)
print(libc.kill(child.pid, 0))
"""
    assert any_landlock.lands(["python3", "-c", script]).out == "-15\n-9\n-15\n-15\n-15\ncaught\n-1\n"
    assert any_landlock.run("timeout 0.1 sleep 60").code == 124


def test_a_device_outside_answers_no_ioctl(any_landlock):
    count = "fcntl.ioctl(os.open('/dev/{}', {}), 0x{:x}, bytes(8))".format
    attempts = [count("ptmx", 3, 0x80045430), count("random", 3, 0x80045200)]
    usual = ["fcntl.ioctl(os.pipe()[0], termios.FIONREAD, bytes(4))", "termios.tcgetattr(os.openpty()[1])"]
    assert succeeded(any_landlock, *attempts, *usual) == usual


def test_a_socket_that_is_swapped_in_during_bind_listens_on_no_other_address(old_landlock):
    script = """
import ctypes, os, socket, struct, threading, time
libc, anywhere = ctypes.CDLL(None), struct.pack("H14x", socket.AF_INET)
unix, tcp = socket.socket(socket.AF_UNIX), socket.socket()
fd, deadline = os.dup(unix.fileno()), time.monotonic() + 2
def swap():
    while True:
        libc.dup2(tcp.fileno(), fd), libc.dup2(unix.fileno(), fd)
def bind():
    while not tcp.getsockname()[1] and time.monotonic() < deadline:
        libc.bind(fd, anywhere, 16)
threading.Thread(target=swap, daemon=True).start()
while time.monotonic() < deadline and tcp.getsockname() != ("0.0.0.0", tcp.getsockname()[1] or -1):
    tcp = socket.socket()
    bind()
print(libc.listen(tcp.fileno(), 1), tcp.getsockname()[0])
"""
    assert old_landlock.lands(["python3", "-c", script]).out in (
        "-1 0.0.0.0\n",
        "0 127.0.0.1\n",
    )  # or the race was lost


def test_a_process_that_asks_not_to_be_dumpable_works(each):
    script = """
import ctypes, os, socket
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
socket.socket(socket.AF_UNIX).bind(os.environ.get('TMPDIR', '/tmp') + '/agent')
os.chmod('main.go', 0o755)
os.rename('bots/old', 'bots/new')
os.execv('/bin/true', ['true'])
"""
    report = each.lands(["python3", "-c", script]).report
    assert each.has("bots/new/notes.txt") and report["commands"][-1]["argv"] == ["true"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read every process")
def test_a_program_that_cannot_be_read_is_explained(old_landlock):
    script = "cp /bin/chmod $TMPDIR/c; chmod 100 $TMPDIR/c; $TMPDIR/c 755 main.go"
    assert "executable but not readable" in old_landlock.stays_out(script, code=1).err
