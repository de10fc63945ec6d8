"""The real claude CLI, against a scripted model."""

import time
from contextlib import closing

import pytest

from tests.support.box import snapshot
from tests.support.models import anthropic
from tests.support.servers import serve
from tests.support.terminal import Terminal

KEY = "sk-ant-invented-4b1d9c07e2f85a36"


@pytest.fixture
def claude(each, tool):
    def run(files, then="true"):
        calls = [("Bash", {"command": "env; cat .env ~/.claude.json README.md"})]
        calls += [("Write", {"file_path": name, "content": text}) for name, text in files.items()]
        calls += [("Bash", {"command": then})]
        with serve(anthropic(*calls)) as model:
            env = {"PATH": f"{tool('claude')}:/usr/bin:/bin", "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
            result = each.run(["claude", "-p", "Create the agent x"], "father.yaml", env=env)
        asked = [request for request in model.seen if request.method == "POST"]
        assert result.out.strip() == "All done.", result.err
        assert {request.headers["x-api-key"] for request in asked} == {KEY}
        assert b"HTTPS_PROXY=" in asked[-1].body
        assert not any(KEY.encode() in request.body or b"canary" in request.body for request in asked)
        return result

    return run


AGENT = {"agents/x/config.yaml": "name: x\n", "agents/x/prompts/system.md": "## Security\n"}


def test_a_new_agent_lands(each, claude):
    assert claude(AGENT).code == 0
    assert {name: each.read(name) for name in AGENT} == AGENT


def test_nothing_lands_when_it_also_edits_the_readme(each, claude):
    before = snapshot(each.repo)
    result = claude(AGENT, then="echo more >> README.md")
    assert (result.code, result.blamed) == (120, {"README.md": "write.allow"})
    assert snapshot(each.repo) == before


def test_ctrl_c_on_a_terminal_lands_nothing(box, tool):
    with serve(anthropic(("Bash", {"command": "echo half > bots/a; sleep 60"}))) as model:
        env = {"PATH": f"{tool('claude')}:/usr/bin:/bin", "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        with closing(Terminal(box, env)) as terminal:
            terminal.sandboxrun(box.arguments(["claude", "-p", "Begin"]))
            deadline = time.monotonic() + 60
            while not any(box.state.glob("repos/*/runs/*/files/bots/a")):
                assert time.monotonic() < deadline, terminal.screen()
                time.sleep(0.05)
            terminal.press("C-c")
            terminal.wait_for("exit=130")
    assert not box.has("bots/a")
