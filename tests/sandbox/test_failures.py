"""A thread or helper process of ours that dies or hangs ends the run as an error, and the work is kept."""

import time

import psutil
import pytest

from sandboxrun.errors import HostError
from sandboxrun.linux import process
from tests.support.box import NARROW, SANDBOXRUN

CONNECT = "curl -s --max-time 20 http://unlisted.test/"


def assert_error_with_work_kept(box, result):
    assert (result.code, result.report["outcome"]) == (125, "error") and not box.has("bots/a")
    box.launcher = SANDBOXRUN
    assert box.cli("apply", result.report["run"]).code == 0 and box.read("bots/a") == "x\n"


@pytest.mark.parametrize(
    ("module", "function", "trigger"),
    [
        ("sandbox.programs", "ProgramRecorder.on_exec", "/bin/true"),
        ("network.session", "Session.run", CONNECT),
        ("admission.locks", "_exemptions", "curl -s --max-time 20 http://127.0.0.1:9/"),
    ],
)
def test_a_thread_that_dies(each, module, function, trigger):
    mark = each.root / "break"
    each.launch_after(
        f"import sandboxrun.{module} as m; real = m.{function}\n"
        f"m.{function} = lambda *a: {{}}['broken'] if os.path.exists({str(mark)!r}) else real(*a)"
    )
    running = each.paused(
        "echo x > bots/a", f"{trigger} || true; sleep 60", NARROW + "network: {allow: ['127.0.0.1:9']}\n"
    )
    mark.touch()
    error = running.communicate("go\n", timeout=30)[1]
    assert "KeyError('broken')" in error and "traceback in" in error
    assert_error_with_work_kept(each, each.result(running, "", error))


@pytest.mark.parametrize("isolation", ["bwrap", "landlock"])
def test_a_sandbox_process_that_is_killed(box, isolation):
    running = box.paused("echo x > bots/a", flags=["--isolation", isolation])
    (first,) = (child for child in psutil.Process(running.pid).children() if child.children())
    first.kill()
    assert_error_with_work_kept(box, box.finish(running))


def test_a_helper_that_checks_files_and_dies(box):
    box.launch_after("import sandboxrun.checks.runner as m; m._answer = lambda *_: os.kill(os.getpid(), 9)")
    policy = NARROW + "checks: [{files: bots/a, require_text: x, action: warn}]\n"
    assert_error_with_work_kept(box, box.run("echo x > bots/a", policy))


def test_a_forked_helper_has_a_deadline(monkeypatch):
    monkeypatch.setattr(process, "HELPER_SECONDS", 0.05)
    for wait in (process.Child.receive, process.Child.reap):
        with pytest.raises(HostError, match="did not answer"):
            wait(process.Child(lambda send: time.sleep(60)))


def test_a_program_of_the_host_has_a_deadline(monkeypatch):
    monkeypatch.setattr(process, "PROGRAM_SECONDS", 0.05)
    with pytest.raises(HostError, match="sleep did not answer"):
        process.output_of(["/bin/sleep", "60"], {})
