"""The API, from a process with an empty environment."""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.box import ROOT


@pytest.fixture
def python(each):
    options = {flag[2:]: value for flag, value in zip(each.flags[::2], each.flags[1::2], strict=True)}

    def run(script):
        prelude = f"import asyncio, os, sandboxrun, threading\nOPTIONS = {options}\n"
        argv = [sys.executable, "-I", "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(
            argv, cwd=each.repo, env=each.env, capture_output=True, text=True, timeout=100, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_importing_it_loads_nothing():
    script = "import sys; before = set(sys.modules); import sandboxrun; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-I", "-c", script], env={}, text=True) == "{'sandboxrun'}\n"


def test_run_diff_apply_undo_and_events(python, each):
    python("""
        events = []
        script = "cat > a; echo out; curl -s http://denied.test || true"
        OPTIONS |= {"review": True, "input": "hi\\n", "capture": True, "on_event": events.append}
        result = sandboxrun.run(["sh", "-c", script], **OPTIONS)
        assert (result.outcome, result.stdout, [e.rule for e in events]) == ("held", b"out\\n", ["network.allow"])
        assert "+hi" in result.diff() and '"held"' in result.to_json()
        assert result.apply().outcome == "promoted" and open("a").read() == "hi\\n"
        assert result.undo().exit_code == 0
        assert sandboxrun.run(["true"], policy="nowhere").error.hint
    """)
    assert not each.has("a")


def test_a_program_with_threads_may_turn_warnings_into_errors(python, each):
    python("""
        import warnings
        warnings.simplefilter("error")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        assert sandboxrun.run(["touch", "a"], **OPTIONS).outcome == "promoted"
    """)
    assert each.has("a")


def test_threads_lose_no_write_and_leak_nothing(python, each):
    python("""
        def one(name):
            assert sandboxrun.run(["sh", "-c", f"echo x > n{name}"], capture=True, **OPTIONS).outcome == "promoted"
        one("first")
        before = len(os.listdir("/proc/self/fd"))
        threads = [threading.Thread(target=one, args=(n,)) for n in range(12)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        assert len(os.listdir("/proc/self/fd")) == before and threading.active_count() == 1
    """)
    assert len(list(each.repo.glob("n*"))) == 13


def test_cancelling_ends_the_command_and_keeps_its_work(python, each):
    python("""
        async def main():
            reader, writer = os.pipe()
            argv = ["sh", "-c", "echo x > a; echo; sleep 600"]
            task = asyncio.create_task(sandboxrun.run_async(argv, stdout=writer, **OPTIONS))
            await asyncio.to_thread(os.read, reader, 1)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and (await sandboxrun.run_async(["false"], **OPTIONS)).exit_code == 1
        asyncio.run(main())
    """)
    cancelled = each.cli("runs", "--json").json[1]
    assert not each.has("a") and each.cli("apply", cancelled["run"]).code == 0 and each.has("a")


def test_the_examples_in_the_manual(python):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert "+hello" in python("\n".join(examples))


def test_bad_input_is_an_error_and_paths_are_from_cwd(python):
    python("""
        assert "NUL" in sandboxrun.run(["echo", "a\\0b"], **OPTIONS).error.message
        assert "workspace" in sandboxrun.run(["true"], workspace="cpy").error.message
        assert sandboxrun.run(["touch", b"a"], cwd="..", repo="repo", **OPTIONS).outcome == "promoted"
    """)


def test_cancelled_before_its_start_the_command_never_starts(python, each):
    python("""
        os.mkfifo("../slow.env")

        async def main():
            task = asyncio.create_task(sandboxrun.run_async(["touch", "a"], env_file="../slow.env", **OPTIONS))
            await asyncio.sleep(0)
            with open("../slow.env", "w"):
                task.cancel()
                await asyncio.sleep(0.01)
            await asyncio.wait([task])

        asyncio.run(main())
    """)
    assert [(record["run"], record["exit_code"]) for record in each.audit()] == [(None, 143)]


def test_a_retry_gets_the_same_input_and_only_its_output_is_captured(python, each):
    each.policy("write: {allow: [bots/]}\nrecovery: {reprompt: 1}\n")
    python("""
        script = 'cat; [ -n "$SANDBOXRUN_FEEDBACK" ] || echo > README.md'
        result = sandboxrun.run(["sh", "-c", script], policy="../policy.yaml", input="hi", capture=True, **OPTIONS)
        assert (result.attempt, result.stdout) == (2, b"hi"), result
    """)
