"""Signals, kills, full disks and moved folders leave a whole repository, a report, and the work within reach."""

import json
import shlex
import signal
import subprocess
import time

import pytest

from tests.support.box import WIDE, snapshot

SIGNAL_AT = """
import importlib
module = importlib.import_module("sandboxrun.{module}")
real = module.{function}
def signalled(*arguments, **options):
    os.kill(os.getpid(), {number})
    return real(*arguments, **options)
module.{function} = signalled
"""
SIGNAL_IN_IMPORT = """
class Finder:
    def find_spec(self, name, *_):
        if name == "sandboxrun.{module}":
            os.kill(os.getpid(), 2)
sys.meta_path.insert(0, Finder())
"""


def in_namespace(box, script):
    """Run a script that may mount things, in which `sandboxrun` runs as an ordinary user."""
    function = f'sandboxrun() {{ unshare -U --map-user=1000 --map-group=1000 {shlex.join(box.launcher)} "$@"; }}'
    return box.sh(shlex.join(["unshare", "-Urm", "sh", "-ec", f"{function}; {script}"]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_apply_and_undo_finish_once_they_have_begun(box, number):
    start = snapshot(box.repo)
    box.stays_out("echo new | tee main.go README.md", WIDE, 121, flags=["--review"])
    box.launch_after(SIGNAL_AT.format(module="promotion.transaction", function="swap_in", number=int(number)))
    assert box.cli("apply", "last").code == 0 and box.read("main.go") == box.read("README.md") == "new\n"
    assert box.cli("undo", "last").code == 0 and snapshot(box.repo) == start


@pytest.mark.parametrize(
    ("module", "function"), [("store.transfer", "_write"), ("evaluation.evaluate", "scan_content")]
)
def test_an_interrupted_import_has_a_report(box, module, function):
    box.stays_out("echo new > main.go", WIDE, 121, flags=["--review"])
    assert box.cli("export", "last", "-o", "../bundle").code == 0
    box.launch_after(SIGNAL_AT.format(module=module, function=function, number=15))
    result = box.cli("import", "../bundle", "--report", "../report.json")
    assert (result.code, result.report["outcome"], box.read("main.go")) == (143, "failed", "package main\n")


@pytest.mark.parametrize("module", ["cli.run", "policy.keys", "cli.options", "sandbox.bwrap", "git.working_files"])
def test_a_signal_while_a_module_loads_is_reported(box, module):
    box.launch_after(SIGNAL_IN_IMPORT.format(module=module))
    assert box.stays_out("echo new > main.go; git status", WIDE, 130).report["outcome"] == "failed"


def test_a_signal_ends_a_check_and_keeps_the_work(box):
    process = box.start(box.arguments("echo new > main.go", WIDE + "checks: [{run: [sleep, '59.25']}]\n"))
    while subprocess.call(["pgrep", "-fx", "sleep 59.25"], stdout=subprocess.DEVNULL):
        assert process.poll() is None
        time.sleep(0.02)
    process.terminate()
    assert box.finish(process).code == 143 and "+new" in box.cli("diff", "last").out


@pytest.mark.parametrize("offence", ["git push || true", "touch a.lock; rm a.lock"])
def test_a_kill_does_not_forgive_an_offence(each, offence):
    policy = "write: {allow: ['**'], deny: ['*.lock']}\ncommands: {deny: [git push]}\n"
    process = each.paused(f"echo work > a; {offence}", policy=policy)
    assert any("✗" in line for line in process.stderr)
    process.kill()
    process.communicate()
    assert each.cli("apply", "last").code == 120 and not each.has("a")


@pytest.mark.parametrize("length", [0, 30, 300])
def test_a_damaged_journal_ends_with_the_drop_that_its_hint_names(box, length):
    box.launch_after(SIGNAL_AT.format(module="promotion.transaction", function="keep_displaced", number=9))
    assert box.run("echo new > main.go").code == -9
    box.launch_after("")
    box.sh(f"truncate -s {length} {box.state}/repos/*/journal.json")
    hint = box.stays_out("true", code=125).report["error"]["hint"]
    assert box.cli(*hint.rpartition(": sandboxrun ")[2].split()).code == 0 and box.run("true").code == 0
    assert [path.read_text() for path in box.state.glob("repos/*/abandoned-*/files/main.go")] == ["package main\n"]


def test_make_rebuilds_after_apply_and_after_undo(box):
    box.write({"Makefile": "out.log: main.go\n\tcp main.go out.log\n"})
    box.stays_out("echo new > main.go", WIDE, 121, flags=["--review"])
    for command, text in (("apply", "new\n"), ("undo", "package main\n")):
        box.sh("make -s")
        assert box.cli(command, "last").code == 0
        assert box.sh("make -s; cat out.log") == text


def test_many_programs_fit_in_the_usual_limit_on_descriptors(each):
    each.write({"again": "#!/bin/sh\n[ $1 = 0 ] && { ulimit -n; exit; }; exec ./again $(($1 - 1))\n"})
    each.sh("chmod +x again")
    for limit in ("-Sn", "-n"):
        launcher = each.launcher
        each.launcher = ["sh", "-c", f'ulimit {limit} 1024; exec "$@"', "sh", *launcher]
        assert each.lands("./again 1100").out == "1024\n"
        each.launcher = launcher


@pytest.mark.parametrize("command", ["runs --json", "show last", "audit --json", "diff last", "schema", "--version"])
def test_output_that_cannot_be_written_is_an_error(box, command):
    box.lands("echo new > main.go")
    with open("/dev/full", "w") as full:
        result = box.finish(box.start(command.split(), stdout=full))
    assert result.code == 125 and "No space left" in result.err


def test_drop_frees_a_full_disk(box):
    script = f"""
        mkdir {box.state}; mount -t tmpfs -o size=2m,mode=700 none {box.state}
        sandboxrun --review -- sh -c 'head -c 1000000 /dev/zero > big' || test $? = 121
        trail={box.state}/audit.jsonl; size=$(stat -c %s $trail)
        printf "%$((4095 - size % 4096))s\\n" >> $trail
        cat /dev/zero > {box.state}/filler || true
        sandboxrun drop last >&2; tail -1 $trail"""
    assert json.loads(in_namespace(box, script))["event"] == "drop"


@pytest.mark.parametrize("state", ["../../state", "../state"])
def test_a_folder_in_the_lower_layer_of_an_image_can_be_removed(box, state):
    script = f"""
        cd ..; mkdir lower upper work merged; cp -a repo lower
        mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work,userxattr merged; cd merged/repo
        export SANDBOXRUN_STATE_DIR={state}
        sandboxrun -- sh -c 'mv bots robots; rm -r src; echo file > src'
        test ! -e bots; cat src robots/old/sub/deep.txt
        sandboxrun undo last; diff -r . ../../repo"""
    assert in_namespace(box, script) == "file\ndeep\n"


def test_the_runs_of_a_moved_repository_move_with_it(each):
    each.lands("echo first > main.go", WIDE)
    process = each.paused("echo second > README.md; git commit -qam both", policy=WIDE)
    each.repo = each.repo.rename(each.root / "moved")
    assert "no longer at" in each.finish(process, "go\n").err
    second, first = (run["run"] for run in each.cli("runs", "--json").json)
    assert each.cli("apply", second, "--commits").code == 0 and each.read("README.md") == "second\n"
    assert each.cli("undo", first).code == 0 and each.read("main.go") == "package main\n"


def test_a_quota_counts_a_file_in_another_letter_case(box):
    policy = WIDE + "quotas: [{name: bots, creates: 'bots/*/config.yaml', max: 1, per: 1h}]\n"
    box.lands("mkdir bots/a; touch bots/a/Config.YAML", policy)
    box.stays_out("mkdir -p Bots/b; touch Bots/b/config.yaml", policy)
