"""The hooks that signal an agent's turns, the answers to them, and the agents' command lines."""

import hashlib
import json
import socket
import subprocess
import tomllib
from functools import cache

import pytest

from sandboxrun.agents.profile import NO_AGENT, Turns, load_agent, profile_files
from sandboxrun.agents.turns import install_hooks, is_interactive, remove_hooks, reply, resume_command


@cache
def shipped(name):
    return load_agent(name, profile_files({"HOME": "/nonexistent"}))


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("claude", "claude --model opus fix", True),
        ("claude", "claude -cp fix", False),
        ("claude", "claude mcp list", False),
        ("claude", "npx -p @anthropic-ai/claude-code claude", True),
        ("claude", "./wrapper --print", False),
        ("codex", "npm exec @openai/codex", True),
        ("codex", "codex -p work resume --last", True),
        ("codex", "npx -y @openai/codex@latest -m big exec go", False),
        ("gemini", "gemini -i go", True),
        ("gemini", "gemini --prompt=go", False),
        ("opencode", "opencode --prompt go", True),
        ("opencode", "opencode run go", False),
        ("copilot", "copilot -i go", True),
        ("copilot", "npx @github/copilot -p go", False),
        ("qwen", "qwen mcp list", False),
        ("pi", "pi go", True),
        ("pi", "pi --mode json go", False),
        ("aider", "aider --version", False),
        ("aider", "uvx --from aider-chat aider --message go", False),
    ],
)
def test_an_interactive_command_is_told_from_a_headless_one(name, line, expected):
    assert is_interactive(shipped(name), line.split()) is expected


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("claude", "/opt/bin/claude fix", "/opt/bin/claude --continue"),
        ("claude", "npx -y @anthropic-ai/claude-code@2 -p fix", "npx -y @anthropic-ai/claude-code@2 --continue"),
        (
            "gemini",
            "npx --package=@google/gemini-cli gemini",
            "npx --package=@google/gemini-cli gemini --resume latest",
        ),
        ("opencode", "npm exec opencode-ai", "npm exec opencode-ai -- --continue"),
        ("aider", "uvx --from aider-chat==1 aider a.py", "uvx --from aider-chat==1 aider --restore-chat-history"),
        ("claude", "sh wrapper.sh fix", ""),
    ],
)
def test_resuming_keeps_the_runner_and_drops_the_prompt(name, line, expected):
    assert resume_command(shipped(name), line.split()) == (tuple(expected.split()) or None)


def test_a_plain_command_has_no_turns():
    assert (reply(NO_AGENT.profile, "a", "b"), is_interactive(NO_AGENT, ["sh"])) == (b"", False)
    assert resume_command(NO_AGENT, ["none"]) is None


def test_the_texts_of_a_reply_stay_data():
    claude = shipped("claude").profile
    assert reply(claude, "") == b""
    assert json.loads(reply(claude, "landed")) == {"systemMessage": "landed"}
    assert json.loads(reply(claude, '"\x1b[2J\udc80é', "${text}\n}")) == {
        "systemMessage": '"\\x1b[2J\\udc80é',
        "decision": "block",
        "reason": "${text}\n}",
    }
    assert reply(shipped("aider").profile, "a\nagent b", "c") == b"person a\nperson agent b\nagent c\n"


def test_the_hook_copies_the_answer_and_is_silent_without_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        script, _ = install_hooks(Turns(), str(tmp_path), server.getsockname()[1], {})
        command = ["bash", "--norc", "-c", script.content, "turn", "end"]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        hook = subprocess.Popen(command, env={"PATH": "/usr/bin:/bin"}, **options)
        with server.accept()[0] as connection:
            assert connection.recv(9) == b"end\n"
            connection.sendall(b"answer")
    assert (hook.communicate()[0], hook.returncode) == (b"answer", 0)
    assert subprocess.run(command, env={"PATH": "/usr/bin:/bin"}, check=True, **options).stdout == b""


def test_hooks_come_and_go_beside_those_of_the_user(tmp_path):
    turns, file = shipped("claude").profile.turns, tmp_path / ".claude/settings.json"
    own = {"model": "opus", "hooks": {"Stop": [{"hooks": [{"command": "true"}]}]}}
    file.parent.mkdir()
    file.write_text(json.dumps(own))
    for port in (1, 2):
        install_hooks(turns, str(tmp_path), port, {})
    assert len(json.loads(file.read_text())["hooks"]["Stop"]) == 2
    remove_hooks(turns, str(tmp_path), {})
    assert json.loads(file.read_text()) == own


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode", "aider", "copilot", "qwen", "pi"])
def test_no_hook_stays_in_a_kept_home(tmp_path, name):
    turns = shipped(name).profile.turns
    install_hooks(turns, str(tmp_path), 1, {"home": "/h"})
    remove_hooks(turns, str(tmp_path), {"home": "/h"})
    assert {file.read_text() for file in tmp_path.rglob("*") if file.is_file()} <= {"", "{}"}


@pytest.mark.parametrize(("event", "label"), [("Stop", "stop"), ("UserPromptSubmit", "user_prompt_submit")])
def test_codex_trusts_the_hooks_as_they_are_written(tmp_path, event, label):
    install_hooks(shipped("codex").profile.turns, str(tmp_path), 1, {"home": "/h"})
    hooks = tomllib.loads((tmp_path / ".codex/config.toml").read_text())["hooks"]
    identity = {"event_name": label, "hooks": [hooks[event][0]["hooks"][0] | {"async": False}]}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    assert hooks["state"][f"/h/.codex/config.toml:{label}:0:0"] == {"trusted_hash": f"sha256:{digest}"}
