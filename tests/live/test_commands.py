"""Looking at a live run, landing it by hand, trying work out, and going on from it."""

import os
import sys

import pytest

import sandboxrun
from tests.support.box import NARROW, SECRET, WIDE


def test_a_live_run_can_be_seen_and_tried(each):
    run = each.paused("echo hello > bots/a; mkdir dist; echo built > dist/a; echo x > README.md")
    shown = each.cli("show", "--json").json
    assert shown["outcome"] == "running" and [finding["path"] for finding in shown["findings"]] == ["README.md"]
    assert each.cli("runs", "--json").json[0]["outcome"] == "running" and "+hello" in each.cli("diff").out
    assert each.cli("exec", "last", "--", "cat", "bots/a", "dist/a").out == "hello\nbuilt\n"
    assert each.cli("apply", "last").code == 120 and each.cli("drop", "last").code == 125
    assert each.cli("apply", "last", "--only", "bots").code == 0 and each.read("bots/a") == "hello\n"
    result = each.finish(run, "go\n")
    assert result.code == 120 and "nothing more landed" in result.err and not list(each.state.glob("**/previews/*"))


def test_nothing_that_the_command_can_write_becomes_a_file_of_the_repository(each):
    run = each.paused("exec 5> bots/a; echo one >&5", "echo two >&5; exit 3")
    assert each.cli("apply", "last").code == 0
    assert each.finish(run, "go\n").code == 3 and each.read("bots/a") == "one\n"
    assert each.cli("apply", "last").code == 0 and each.read("bots/a") == "one\ntwo\n"


def test_a_write_through_a_mapping_after_a_landing_is_not_lost(each):
    script = "import mmap; f = open('bots/a', 'w+b'); f.truncate(1); m = mmap.mmap(f.fileno(), 1); m[0] = 49; "
    run = each.start(each.arguments(["python3", "-uc", script + "print('ready'); input(); m[0] = 50"]))
    assert run.stdout.readline() == "ready\n" and each.cli("apply", "last").code == 0
    assert each.finish(run, "go\n").code == 0 and each.read("bots/a") == "2"


def test_a_landing_copies_one_moment_of_a_busy_command(each):
    loop = "(i=0; while :; do i=$((i + 1)); for f in a b; do echo $i > bots/t; mv bots/t bots/$f; done; done) &"
    run = each.paused(f"{loop} until [ -e bots/b ]; do sleep 0.01; done", "kill $!; wait")
    for _ in range(3):
        assert each.cli("apply", "last").code == 0
        assert int(each.read("bots/a")) - int(each.read("bots/b")) in (0, 1)
    assert each.finish(run, "go\n").code == 0


def test_an_overlay_shows_saves_and_commits_to_any_command(box):
    wait = "until [ $(git log --oneline | wc -l) = 2 ]; do sleep 0.05; done"
    run = box.paused("cat README.md src/app.py > /dev/null; test ! -e new", f"{wait}; cat README.md new; ls src")
    box.sh("echo saved > tmp; mv tmp README.md; echo new > new; rm src/app.py; git commit -qam user")
    result = box.finish(run, "go\n")
    assert (result.code, result.out) == (0, "saved\nnew\n")


def test_a_live_runs_undo_data_does_not_expire(box):
    run = box.paused("echo x > main.go")
    box.cli("apply", "last")
    assert box.cli("gc", "--older-than", "0s", "--json").json["expired"] == []
    assert box.finish(run, "go\n").code == 0
    assert len(box.cli("gc", "--older-than", "0s", "--json").json["expired"]) == 1


def test_a_run_goes_on_from_files_commits_and_bases(each):
    each.sh("seq 20 > list; git add list; git commit -qm list")
    first = "sed -i 1s/1/agent/ list; echo x > a; git add a; git commit -qm one; rm -r bots; exit 3"
    assert each.run(first, None).code == 3
    each.sh("sed -i 20s/20/user/ list")
    result = each.lands(
        "git status -suno -- a list; test ! -e bots; git commit -qm two list", None, flags=["--from", "last"]
    )
    assert (
        result.out == " M list\n"
        and each.sh("sed -n '1p;$p' list; git log --format=%s -2") == "agent\nuser\ntwo\none\n"
    )


def test_going_on_keeps_refused_paths_until_they_are_put_back(box):
    box.stays_out("echo x > README.md; echo x > bots/a")
    box.stays_out("true", flags=["--from", "last"])
    box.lands("git checkout README.md", flags=["--from", "last"])
    assert box.has("bots/a") and box.read("README.md") == "readme\n"


def test_going_on_keeps_hidden_paths_and_security_findings(box):
    box.stays_out("echo x > bots/a; exit 3", code=3)
    box.lands("test ! -e vault", WIDE, flags=["--from", "last"])
    box.stays_out("echo x > bots/b; echo x > .env; rm .env")
    box.stays_out("true", WIDE, flags=["--from", "last"])
    box.stays_out(f"echo {SECRET} > bots/b")
    assert "holds a secret" in box.stays_out("true", code=125, flags=["--from", "last"]).err
    assert SECRET not in box.cli("exec", "last", "--", "cat", "bots/b").out


def test_exec_has_no_network_or_keys_keeps_nothing_and_is_never_last(each):
    policy = NARROW + "commands: {deny: [touch]}\nenv: {pass: [API_TOKEN]}\n"
    body = "env; git log --format=%%s; cat .env; touch a; echo 2 > bots/a; exit 7"
    script = f"printf '#!/bin/sh\\n{body}' > bots/try; chmod +x bots/try"
    held = each.stays_out(f"echo 1 > bots/a; {script}", policy, 121, flags=["--review"])
    tried = each.cli("exec", "last", "--", "bots/try", env={"API_TOKEN": SECRET})
    assert tried.code == 7 and "start" in tried.out and "is denied" in tried.err
    assert SECRET not in tried.out + tried.err and "HTTPS_PROXY=" not in tried.out
    assert each.cli("apply", "last", "--json").json["run"] == held.report["run"] and each.read("bots/a") == "1\n"


def test_runs_says_when_it_has_cut_its_list(box):
    box.lands("true")
    box.lands("true")
    assert "1 older run: sandboxrun runs --limit 2" in box.cli("runs", "-n", "1").out


def test_the_api_has_a_handle_on_a_live_run(box):
    reader, writer = os.pipe()
    command = ["sh", "-c", "echo 1 > a; echo ready; sleep 60"]
    with sandboxrun.start(command, cwd=box.repo, env=box.env, stdout=writer, stderr=sys.__stderr__) as live:
        assert os.read(reader, 6) == b"ready\n" and "+1" in live.diff()
        assert live.apply().outcome == "promoted" and box.read("a") == "1\n"
        with pytest.raises(TimeoutError):
            live.wait(0)
        result = live.stop()
    assert (result.run, result.exit_code, result.landings) == (live.run, 143, 1)
    assert result.undo().outcome == "undone" and not box.has("a")
    assert sandboxrun.start(["no-such-program"], cwd=box.repo, env=box.env).wait().exit_code == 127


def test_export_does_not_pass_the_last_landing_off_as_the_whole(box, agent):
    toy = agent(box)
    toy.lands("echo 1 > bots/first")
    toy.begin("echo 2 > bots/last")
    assert toy.end().code == 0
    result = box.cli("export", "last", "-o", "../run.tar")
    assert result.code == 125 and "several steps" in result.err and not (box.root / "run.tar").exists()
