"""Awkward hosts, each simulated in namespaces of the test's own."""

import os
import shutil
import sys

import pytest

from tests.support.box import SANDBOXRUN, SECRET, WIDE

HOST = ["bwrap", "--dev-bind", "/", "/", "--unshare-user"]
NO_NAMESPACES = [*HOST, "--disable-userns", "--cap-drop", "ALL"]
COVERED_PROC = [*HOST, "--ro-bind", "/dev/null", "/proc/uptime"]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def pretending(setup):
    return [sys.executable, "-I", "-c", f"import os, sys; {setup}; from sandboxrun.cli.main import main; main()"]


def with_release(release):
    return f"real = os.uname(); os.uname = lambda: os.uname_result((*real[:2], {release!r}, *real[3:]))"


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ("sys.platform = 'darwin'", "macOS"),
        ("sys.platform = 'win32'; del os.uname", "Windows"),
        (with_release("4.4.0-19041-Microsoft"), "WSL1"),
    ],
)
def test_other_systems_get_one_line(box, setup, name):
    box.launcher = pretending(f"{setup}; sys.modules.update(fcntl=None, pwd=None, ctypes=None)")
    result = box.run("true")
    assert result.code == 125 and result.err.count("\n") == 1 and f"{name} is not supported" in result.err


def test_no_new_user_namespace_and_no_vsock(each):
    script = """
import ctypes, errno, os, socket, threading
libc = ctypes.CDLL(None, use_errno=True)
clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
for call in (lambda: libc.unshare(0x10020000), lambda: libc.syscall(clone, 0x10000011, 0, 0, 0, 0),
             lambda: libc.syscall(435, 0, 0), lambda: libc.socket(40, 1, 0)):
    print(call(), errno.errorcode[ctypes.get_errno()])
threading.Thread(target=print, args=["threads work"]).start()
"""
    expected = ["-1 EPERM", "-1 EPERM", "-1 ENOSYS", "-1 EACCES", "threads work"]
    assert each.lands(["python3", "-c", script]).out.splitlines() == expected


@pytest.mark.parametrize("host", [NO_NAMESPACES, COVERED_PROC], ids=["no namespaces", "covered proc"])
@pytest.mark.parametrize("workspace", ["auto", "copy"])
def test_bubblewrap_gives_way_quietly(make_box, host, workspace):
    box = make_box("--workspace", workspace)
    box.launcher = [*host, *SANDBOXRUN]
    refused = box.stays_out("echo x > bots/a", code=125, flags=["--isolation", "bwrap"])
    assert refused.err.startswith("sandboxrun: error: no isolation") and "sysctl" not in refused.err
    result = box.lands("echo x > bots/a")
    assert result.report["isolation"] == "landlock" and result.err.startswith("sandboxrun:")


def test_the_hint_names_no_back_end_that_has_just_failed(box):
    no_effect = "import sandboxrun.linux.landlock as n; n.restrict_self = lambda ruleset: None"
    box.launcher = [*NO_NAMESPACES, *pretending(no_effect)]
    error = box.stays_out("true", code=125).err
    assert "does not protect files" in error and "--isolation landlock" not in error
    assert "--isolation landlock" not in box.cli("doctor").out


def test_another_seccomp_listener_as_under_wsl_with_mirrored_networking(box):
    taken = "from sandboxrun.linux import seccomp as s; s.install(s.assemble([s.Case('syslog', s.NOTIFY)]))"
    box.launcher = pretending(taken)
    report = box.lands("git mv bots/old bots/new").report
    assert report["workspace"] == "copy" and "another seccomp listener" in report["not_checked"][0]
    assert "networkingMode" in box.stays_out("true", code=125, flags=["--isolation", "landlock"]).err
    assert "networkingMode" in box.stays_out("true", WIDE + "limits: {commands: 9}\n", code=125).err


def test_the_copy_under_bubblewrap_where_only_it_has_namespaces(box):
    refuse = "import sandboxrun.linux.mounts as n; n.enter_own_mounts = lambda: os.open('/proc/none', 0)"
    box.launcher = pretending(refuse)
    report = box.lands("echo x > bots/a").report
    assert (report["isolation"], report["workspace"]) == ("bwrap" if os.geteuid() else "landlock", "copy")


@pytest.mark.parametrize("kind", ["tmpfs", "overlay"])
def test_state_on_another_filesystem(box, kind):
    box.sh("mkdir state lower upper work", cwd=box.root)
    options = "-o lowerdir=../lower,upperdir=../upper,workdir=../work,userxattr" if kind == "overlay" else "-o mode=700"
    mount = f'mount -t {kind} {options} none ../state && exec "$@"'
    box.launcher = ["unshare", "-Urm", "sh", "-c", mount, "sh", *SANDBOXRUN]
    box.lands("test ! -e .env; rm -r bots/old; mkdir bots/old; echo x > bots/old/a")
    assert os.listdir(box.repo / "bots/old") == ["a"]


def test_a_mount_inside_the_repository(box):
    volume = box.root / "volume"
    box.write({"data": "old\n", "gone": "", ".env": SECRET}, under=volume)
    box.launcher = [*HOST, "--bind", str(volume), str(box.repo / "bots/mounted"), *SANDBOXRUN]
    box.lands("cd bots/mounted; test ! -e .env; echo new >> data; rm gone; echo x > added; echo x > ../beside")
    assert (volume / "data").read_text() == "old\nnew\n" and sorted(os.listdir(volume)) == [".env", "added", "data"]
    assert box.cli("undo", "last").code == 0
    assert (volume / "data").read_text() == "old\n" and sorted(os.listdir(volume)) == [".env", "data", "gone"]


@as_root
@pytest.mark.parametrize("isolation", ["bwrap", "landlock"])
@pytest.mark.parametrize("modes", ["go+rX", "go="])
def test_root_in_the_repository_of_another_user(box, modes, isolation):
    box.sh(f"git gc -q; chown -R 4242:4243 .; chmod -R {modes} .")
    script = "git log --oneline | grep start; mkdir bots/new; echo x > bots/new/a; echo x >> main.go; rm -r bots/old"
    policy, flags = WIDE + "git: commits\nhide: [/vault/]\n", ["--isolation", isolation]
    box.lands(f"{script}; git add -A; git commit -qm more", policy, flags=flags)
    strangers = "find . ! -uid 4242 -o ! -gid 4243"
    assert box.sh(strangers) == "" and "more" in box.sh("git -c safe.directory='*' log --all --oneline")
    assert box.cli("undo", "last").code == 0
    assert box.sh(strangers) == "" and box.has("bots/old/sub/deep.txt")


def test_windows_drives_stay_outside(box):
    drive = box.root / "drive"
    box.write({"Windows/cmd.exe": "#!/bin/sh\n", "jdk/lib/modules": "", "jdk/bin/java": "#!/bin/sh\n"}, under=drive)
    box.sh("chmod -R +x drive; mkdir home/bin; ln -s /mnt/c/Windows/cmd.exe home/bin/cmd", cwd=box.root)
    wsl2 = pretending(with_release("6.6.87.2-microsoft-standard-WSL2"))
    box.launcher = [*HOST, "--tmpfs", "/mnt", "--bind", str(drive), "/mnt/c", *wsl2]
    env = {"PATH": f"{box.home}/bin:/mnt/c/Windows:{box.env['PATH']}", "JAVA_HOME": "/mnt/c/jdk", "WSL_INTEROP": "/x"}
    assert box.lands('test ! -e /mnt/c; test ! -e /run/WSL; echo "$WSL_INTEROP"', env=env).out == "\n"


def test_doctor_tries_every_back_end_and_names_keys_only(box):
    result = box.cli("doctor", "--json", env={"ANTHROPIC_API_KEY": SECRET})
    assert [backend["works"] for backend in result.json["backends"]] == [True] * 3
    assert {agent["name"]: agent["keys"] for agent in result.json["agents"]}["claude"] == ["ANTHROPIC_API_KEY"]
    assert SECRET not in result.out and os.listdir(box.state) == []


def test_doctor_without_namespaces(box):
    box.launcher = [*NO_NAMESPACES, *SANDBOXRUN]
    result = box.cli("doctor")
    assert result.code == 0 and "Runs use landlock" in result.out
    assert "fix:" in result.out and "sysctl" not in result.out and "privileged" not in result.out.replace("unpriv", "")


def test_doctor_runs_no_program_of_the_repository(box):
    box.write({"bin/bwrap": f'#!/bin/sh\n: > {box.root}/ran\nexec {shutil.which("bwrap")} "$@"\n'})
    box.sh("chmod +x bin/bwrap")
    assert box.cli("doctor", env={"PATH": f"{box.repo}/bin:{box.env['PATH']}"}).code == 0
    assert not (box.root / "ran").exists()


@pytest.mark.slow
def test_the_self_test_passes(box):
    for backend in box.cli("doctor", "--self-test", "--json").json["backends"]:
        assert backend["self_test"] and all(backend["self_test"].values()), backend
