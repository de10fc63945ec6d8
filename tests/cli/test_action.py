import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sandboxrun.cli.action import words_of
from sandboxrun.errors import UsageError
from tests.support.box import NARROW, ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
EXAMPLE = ROOT / "examples/github-pull-request.yml"


def use_action(box, *, installs=False, **inputs):
    """Runs the steps as a runner would. Gives the exit code, the log and the outputs."""
    temp = box.root / "temp"
    temp.mkdir()
    inputs = {"policy": box.policy(NARROW), "command": "", "bundle": ""} | inputs
    env = {"GITHUB_ACTIONS": "true", "GITHUB_ACTION_PATH": str(ROOT), "GITHUB_OUTPUT": str(temp / "out")}
    env |= box.env | {"RUNNER_TEMP": str(temp), "PROMPT": "$(touch pwned) 'x"}
    install, step = ACTION["runs"]["steps"]
    if installs:
        subprocess.run(
            ["bash", "-ec", f"RUNNER_TEMP=$1 GITHUB_ACTION_PATH=$2; {install['run']}", "-", temp, ROOT], check=True
        )
    else:
        (temp / "sandboxrun-venv").symlink_to(sys.prefix)
    env |= {name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\w+) }}", text)[1]] for name, text in step["env"].items()}
    done = subprocess.run(
        ["bash", "-ec", step["run"]], cwd=box.repo, env=env, capture_output=True, text=True, check=False
    )
    assert "Traceback" not in done.stderr, done.stderr
    outputs = dict(line.split("=", 1) for line in (temp / "out").read_text().splitlines())
    assert outputs.keys() == ACTION["outputs"].keys()
    return done.returncode, done.stdout + done.stderr, outputs


@pytest.mark.parametrize("installs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_job_hands_off_to_another(make_box, installs):
    first, second = make_box(name="first"), make_box(name="second")
    code, log, outputs = use_action(first, installs=installs, command="""sh -c 'echo "$0" > bots/a' "$PROMPT" """)
    assert (code, outputs["outcome"]) == (0, "promoted"), log
    assert json.loads(Path(outputs["report"]).read_text())["changes"][0]["path"] == "bots/a"
    code, log, outputs = use_action(second, bundle=outputs["bundle"])
    assert (code, outputs["outcome"]) == (0, "promoted"), log
    assert second.read("bots/a") == "$(touch pwned) 'x\n" and not first.has("pwned")


def test_the_runner_obeys_our_annotations_and_not_the_command(box):
    code, log, outputs = use_action(box, command="sh -c 'printf ::error::forged; echo x > README.md'")
    assert (code, outputs["outcome"], outputs["bundle"]) == (120, "refused", "")
    obeyed = re.sub(r"(?s)::stop-commands::(\w+)\n.*?\n::\1::\n", "", log)
    assert "forged" in log and obeyed.startswith("::error file=README.md,") and obeyed.count("\n") == 1


def test_no_input_is_an_error(box):
    code, log, outputs = use_action(box)
    assert (code, outputs["outcome"]) == (125, "error") and "either `command` or `bundle`" in log


@pytest.mark.parametrize("command", ["a && b", "a>b", "a\nb", "a;", "a 'b", "a $UNSET"])
def test_what_needs_a_shell_is_an_error(command):
    with pytest.raises(UsageError):
        words_of(command, {})


def test_quotes_and_continued_lines():
    assert words_of("a '&&' \\\n  \"b\nc\" #1\n", {}) == ["a", "&&", "b\nc", "#1"]


def test_no_script_holds_an_expression_and_the_agent_cannot_write():
    jobs = yaml.safe_load(EXAMPLE.read_text())["jobs"]
    assert not [s for job in (ACTION["runs"], *jobs.values()) for s in job["steps"] if "${{" in s.get("run", "")]
    assert jobs["agent"]["permissions"] == {"contents": "read"}


@pytest.mark.slow
def test_the_linters_pass(tool, tmp_path):
    """actionlint checks a local action's inputs and outputs, but not its scripts: shellcheck gets those."""
    options = {"cwd": tmp_path, "env": {"PATH": tool("actionlint")}, "text": True, "check": False}
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".github/workflows/a.yml").write_text(EXAMPLE.read_text().replace("OWNER/sandboxrun@COMMIT", "./"))
    (tmp_path / "action.yml").write_text((ROOT / "action.yml").read_text())
    assert subprocess.run(["actionlint"], **options).returncode == 0  # noqa: PLW1510
    gitlab = yaml.safe_load((ROOT / "examples/gitlab-ci.yml").read_text())
    scripts = [step["run"] for step in ACTION["runs"]["steps"]]
    scripts += ["\n".join(gitlab["default"]["before_script"] + gitlab[job]["script"]) for job in gitlab["stages"]]
    for script in scripts:
        assert subprocess.run(["shellcheck", "--shell=bash", "-"], input=script, **options).returncode == 0  # noqa: PLW1510
