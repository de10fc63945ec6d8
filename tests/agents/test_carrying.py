"""The user's own settings of an agent, with shell scripts in place of the agents."""

import json
import tomllib

import pytest

from sandboxrun.agents.formats import parse_settings
from sandboxrun.agents.screening import Screen
from sandboxrun.secrets.detectors import KnownSecrets
from tests.support.box import SECRET

KEYS = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), "invented-0123456789")
SHOW = "cat ~/.claude/settings.json"


def run(box, script, agent="claude", policy=""):
    return box.lands(script, f"agent: {agent}\nhome: keep\n{policy}", env=KEYS)


def write(box, files):
    box.write({name: text if isinstance(text, str) else json.dumps(text) for name, text in files.items()}, box.home)


def test_a_kept_home_follows_the_user_and_notes_come_once(box):
    permissions = {"deny": ["Bash(rm:*)", f"Bash(curl -H {SECRET})"], "defaultMode": "plan"}
    write(box, {".claude/settings.json": {"model": "mine", "permissions": permissions, "env": {"TOKEN": SECRET}}})
    first = run(box, SHOW)
    assert first.json["model"] == "mine" and SECRET not in first.out + first.err
    assert first.json["permissions"] == {"deny": ["Bash(rm:*)"], "defaultMode": "bypassPermissions"}
    assert "env.TOKEN" in first.err and "an entry of permissions.deny" in first.err
    assert "runs without" not in run(box, """sed -i '1a "theme": "light",' ~/.claude/settings.json""").err
    write(box, {".claude/settings.json": {"hooks": {"Stop": []}}})
    last = run(box, SHOW)
    assert "runs without hooks" in last.err and last.json["theme"] == "light"
    assert "model" not in last.json and "deny" not in last.json["permissions"]


def test_servers_come_without_secrets_or_stay_out(box):
    servers = {
        "local": {"command": "cat", "env": {"LEVEL": "info", "DB_PASSWORD": "abc", "ODD": SECRET}},
        "allowed": {"type": "http", "url": "https://docs.example.test/mcp"},
        "far": {"type": "http", "url": "https://far.example.test/mcp"},
        "fetched": {"command": "npx", "args": ["-y", "some-server"]},
        "header": {"url": "https://docs.example.test/", "headers": {"Authorization": "Bearer letmein"}},
        "variable": {"command": "cat", "env": {"TOKEN": "${GH_TOKEN}"}},
        "login": {"command": "cat", "args": ["~/.claude/.credentials.json"]},
    }
    projects = {str(box.repo): {"mcpServers": {"here": {"command": "cat"}}}, "/x": {"mcpServers": servers}}
    write(box, {".claude.json": {"mcpServers": servers, "projects": projects, "primaryApiKey": SECRET}})
    write(box, {".claude/.credentials.json": "{}"})
    result = run(box, "cat ~/.claude.json", policy="network: {allow: [docs.example.test]}\n")
    assert result.json["mcpServers"] == {
        "local": {"command": "cat", "env": {"LEVEL": "info"}},
        "allowed": servers["allowed"],
    }
    assert [list(project["mcpServers"]) for project in result.json["projects"].values()] == [["here"]]
    assert all(f"mcpServers.{name} " in result.err for name in servers.keys() - {"allowed"})
    assert "add 'far.example.test' to network.allow" in result.err and SECRET not in result.out + result.err


def test_scripts_in_the_agents_folder_run_read_only(each):
    line = {"type": "command", "command": f"sh {each.home}/.claude/line/show.sh"}
    files = {
        "line/show.sh": '. "${0%/*}/words.sh"\n',
        "line/words.sh": "echo fine\n",
        "settings.json": {"statusLine": line},
    }
    files |= {
        "line/config.json": {"token": "abc123def456"},
        "leaky.sh": "API_TOKEN=abc123def456\n",
        "history": "abc123",
    }
    write(each, {f".claude/{name}": text for name, text in files.items()})
    write(each, {".claude.json": {"mcpServers": {"leaky": {"command": "sh", "args": ["~/.claude/leaky.sh"]}}}})
    script = f"""eval "$({SHOW} | sed -n 's/.*"command": "\\(.*\\)"/\\1/p')"; cd ~/.claude; grep -Rs abc123 . || true"""
    result = run(each, script + "; ! touch line/show.sh line/new")
    assert result.out == "fine\n" and "its script ~/.claude/leaky.sh holds a secret" in result.err


def test_a_script_brings_those_that_it_names_and_never_the_whole_folder(box):
    settings = {"statusLine": {"command": "sh ~/.claude/show.sh"}}
    files = {"show.sh": ". ~/.claude/words.sh\n", "words.sh": "echo fine\n", "other.sh": "", "package.json": "{}"}
    write(box, {f".claude/{name}": text for name, text in (files | {"settings.json": settings}).items()})
    write(box, {".claude.json": {"mcpServers": {"all": {"command": "ls", "args": ["~/.claude"]}}}})
    result = run(box, "sh ~/.claude/show.sh; test ! -e ~/.claude/other.sh")
    assert result.out == "fine\n" and "it needs ~/.claude, which is private" in result.err


def test_a_damaged_file_is_named_and_the_others_are_carried(box):
    rules = (
        'prefix_rule(pattern=["ls"], decision="allow")\nprefix_rule(\n  pattern=["rm"],\n  decision="forbidden",\n)\n'
    )
    write(box, {".codex/config.toml": "model = ", ".codex/rules/default.rules": rules})
    result = run(box, "cat ~/.codex/rules/*", "codex")
    assert result.out == rules.partition("\n")[2] and "~/.codex/config.toml, since it cannot be read" in result.err
    write(box, {".codex/config.toml": "\ufeffmodel = 'mine'\r\nsandbox_mode = 'read-only'\r\n"})
    (box.home / ".codex/rules/default.rules").unlink()
    settings = tomllib.loads(run(box, "cd ~/.codex; test ! -e rules/default.rules; cat config.toml", "codex").out)
    assert (settings["model"], settings["sandbox_mode"]) == ("mine", "danger-full-access")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_have_comments_and_trailing_commas(encoding):
    text = '// "a\r\n{"url": "http://x/*,]", /* b */ "list": [1, // c\r\n],}'
    assert parse_settings("a.json", text.encode(encoding)) == {"url": "http://x/*,]", "list": [1]}


@pytest.mark.parametrize(
    ("setting", "is_secret"),
    [
        (["--api-key", "hunter2"], True),
        (["--token=hunter2"], True),
        (["-e", "DB_PASSWORD=abc"], True),
        (["postgres://me:pw@db/app"], True),
        ("https://x.test/mcp?key=abcdef", True),
        ("https://x.test/s/0b9d6c1e-aaaa-bbbb-cccc-123456789012/mcp", True),
        ("curl -H 'X-Api-Key: hunter2' x", True),
        ("curl -u me:hunter2 x", True),
        ({"X-Team": "a1b2c3d4e5f6a7b8c9"}, True),
        ({"X-Auth": "letmein"}, True),
        (["abcdefghijklmnop0123456789"], True),
        ("echo elsewhere-42", True),
        ({"Authorization": "Bearer ${TOKEN}"}, False),
        (["--max-tokens", "4000", "--auth", "none"], False),
        (["Bash(gh auth token:*)", "Read(./secrets/**)", "Bash(docker login --password:*)"], False),
        ({"gh auth token": "deny", "*.key": "deny", "*token": "deny"}, False),
        ([{"key": "ctrl+shift+f12", "command": "edit.clear"}], False),
        ("jq -r '.context_window.total_input_tokens'", False),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", False),
    ],
)
def test_secrets_are_told_from_settings(setting, is_secret):
    assert Screen(KnownSecrets(), [{"env": {"TOKEN": "elsewhere-42"}}]).in_setting(setting) is is_secret


def test_an_ordinary_status_line_script_holds_no_secret():
    script = b"""#!/bin/bash
input=$(cat)
TOKENS=$(echo "$input" | jq -r '.context_window.total_input_tokens')
cache_key=$session_id
SESSION=$(echo "$input" | jq -r .session_id)
printf '\\033[01;32m%s\\033[00m tokens: %s' "$(whoami)" "$TOKENS"
"""
    assert not Screen(KnownSecrets(), []).in_file("line.sh", script)
