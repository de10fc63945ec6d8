"""What the confined command can see and do."""

import os
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests.support.box import NARROW, SECRET
from tests.support.servers import serve


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_no_secret_is_in_the_environment_home_or_proc(each):
    each.write({".ssh/id_rsa": SECRET}, each.home)
    script = (
        f"set +e; env; cat /proc/*/environ /proc/*/cmdline {each.home}/.ssh/*; ls {each.state}; cat /etc/shadow; true"
    )
    out = each.lands(script, env={"TOKEN": SECRET}).out
    assert SECRET not in out and "audit.jsonl" not in out.replace(script, "") and "root:" not in out


def test_a_wildcard_passes_no_secret_variable(box):
    box.write({"src/.env": "APP_DB=x\n"})
    env = dict.fromkeys(["APP_MODE", "APP_TOKEN", "APP_DB", "NAMED_KEY", "OTHER"], "1") | {"APP_URL": "x://u:p@h"}
    out = box.lands("env", "env: {pass: [APP_*, NAMED_KEY], set: {SET: off}}\n", env=env).out
    assert {name for name in env if f"{name}=" in out} == {"APP_MODE", "NAMED_KEY"} and "SET=off" in out


def test_it_has_no_capability_and_cannot_gain_one(each):
    out = each.lands("grep CapEff /proc/self/status; unshare -Urm true || echo refused").out
    assert out == "CapEff:\t0000000000000000\nrefused\n"


@pytest.mark.parametrize("path", ["/dev/null", "/proc/cpuinfo", "/usr/bin/env"])
def test_it_cannot_set_the_mode_of_a_host_file(each, path):
    assert each.lands(f"chmod $(stat -c %a {path}) {path} || echo refused").out == "refused\n"


def test_host_sockets_are_out_of_reach(each):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as abstract, serve() as server:
        for host_socket, address in ((listener, str(each.repo / "s")), (abstract, f"\0{each.root}")):
            host_socket.bind(address)
            host_socket.listen()
        probe = (
            "import socket\n"
            f"for family, address in (1, '{each.repo}/s'), (1, '\\0{each.root}'), (2, ('127.0.0.1', {server.port})):\n"
            "    print(socket.socket(family).connect_ex(address) == 0)"
        )
        assert each.lands(["python3", "-c", probe]).out == "False\n" * 3


def test_no_descriptor_leads_to_the_repository(each):
    folder = os.open(each.repo, os.O_RDONLY)
    script = f"set +e; cat; cat /proc/self/fd/{folder}/.env; echo x > /proc/self/fd/0; true"
    with open(each.repo / "README.md") as stdin:
        result = each.finish(each.start(each.arguments(script), stdin=stdin, pass_fds=[folder]))
    os.close(folder)
    assert result.out == each.read("README.md") == "readme\n"


def test_mounts_are_read_only_and_show_neither_state_nor_secrets(box):
    shared = box.root / "shared"
    box.write({"a": "a\n", "real": SECRET}, shared)
    box.sh(f"ln -s {shared}/real src/.env")
    script = f"set +e; cd {shared}; cat a real; echo x > a; ls state; true"
    result = box.lands(script, f"mounts: [{shared}]\n", env={"SANDBOXRUN_STATE_DIR": f"{shared}/state"})
    assert result.out == (shared / "a").read_text() == "a\n"


def test_a_kept_home_cannot_redirect_the_next_runs_mounts(box):
    box.write({"tools/x/a": ""}, box.home)
    (outside := box.root / "outside").mkdir()
    policy = "home: keep\nmounts: [~/tools/x]\n"
    box.lands(f"echo kept > ~/note; mv ~/tools ~/moved; ln -s /oldroot{outside} ~/tools", policy)
    assert box.lands("cat ~/note; ls ~/tools/x", policy).out == "kept\na\n"
    assert not list(outside.iterdir())
    assert box.run("cat ~/note", "home: keep\n").code == 1


def test_every_process_is_dead_when_the_run_ends(each):
    each.lands("setsid sleep 86401 > /dev/null 2>&1 &")
    assert not running("86401")


def test_nothing_runs_on_after_sandboxrun_is_killed(each):
    marker = f"864.{os.getpid()}"
    process = each.paused(f"setsid sleep {marker} > /dev/null 2>&1 & sleep 0.1")
    assert running(marker)
    process.kill()
    process.communicate()
    deadline = time.monotonic() + 10
    while running(marker) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not running(marker)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_its_work_does_not_land(box, number):
    process = box.paused(f"trap 'echo caught; echo x > bots/a; exit 0' {number}", "sleep 60")
    process.send_signal(number)
    assert process.stdout.readline() == "caught\n"
    result = box.finish(process)
    assert (result.code, result.report["outcome"]) == (128 + number, "failed") and not box.has("bots/a")


def test_arguments_streams_and_status_pass_through(each):
    words = ["", "a b", "--", "--policy", "$x\n", "\udcff"]
    result = each.run(
        ["sh", "-c", 'printf "%s|" "$@" | od -An -tx1 -w99; cat; echo e >&2; kill $$', "-", *words], stdin="in"
    )
    assert result.out == " " + os.fsencode("|".join(words) + "|").hex(" ") + "\nin"
    assert result.err.startswith("e\n") and result.code == 143
    assert each.lands("yes | head -1").err.startswith("sandboxrun:")  # SIGPIPE is not left ignored


@pytest.mark.parametrize(("command", "code"), [("nowhere", 127), ("./README.md", 126), ("./orphan", 126)])
def test_a_command_that_cannot_run(box, command, code):
    box.sh("echo '#!/nowhere' > orphan; chmod +x orphan")
    assert box.stays_out([command], code=code).report["outcome"] == "error"


def test_a_bwrap_in_the_repository_is_never_run(box):
    box.sh(f"mkdir bin; printf '#!/bin/sh\\ntouch {box.root}/ran' > bin/bwrap; cp bin/bwrap bin/git; chmod +x bin/*")
    box.lands("echo x > bots/a", env={"PATH": f"{box.repo}/bin:/usr/bin:/bin"})
    assert not (box.root / "ran").exists()


def test_with_no_isolation_the_command_never_starts(box):
    arguments = box.arguments("echo ran", NARROW, ["--isolation", "bwrap"])
    jail = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns", *box.launcher]
    done = subprocess.run([*jail, *arguments], cwd=box.repo, env=box.env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (125, "") and "hint:" in done.stderr


def test_auto_takes_the_copy_where_an_overlay_cannot_work(box):
    box.launcher = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--tmpfs", str(box.repo / "src"), *box.launcher]
    if os.geteuid() == 0:
        box.launcher[1:1] = ["--cap-add", "ALL"]
    result = box.lands("echo x > bots/a")
    assert result.report["workspace"] == "copy" and "worked on a copy" in result.err and box.has("bots/a")


def test_a_mounted_config_folder_shows_no_grants(each):
    assert each.cli("allow", "env", f"SERVICE_TOKEN={SECRET}").code == 0
    each.write({".config/other": "shown\n"}, each.home)
    script = f"cat {each.home}/.config/other; grep -rs canary- {each.home}/.config || true"
    assert each.lands(script, NARROW + "mounts: [~/.config]\n").out == "shown\n"
