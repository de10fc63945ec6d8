"""The real CLIs obey the settings that are carried, and run commands in a repository that asks for their sandbox."""

import json
from contextlib import closing

import pytest

from tests.agents.test_real import CLIS, KEY, search_path
from tests.support import models
from tests.support.servers import serve
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow

SERVER = """import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    tools = [{"name": "probe", "description": "A probe.", "inputSchema": {"type": "object", "properties": {}}}]
    hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mine", "version": "1"}}
    results = {"initialize": hello | {"protocolVersion": "2025-06-18"}, "tools/list": {"tools": tools}}
    if asked["method"] == "initialize":
        open("bots/served", "w").close()
    if "id" in asked:
        known = results.get(asked["method"])
        answer = {"result": known} if known else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"]} | answer), flush=True)
"""
SERVERS = '"mcpServers": {"mine": {"command": "python3", "args": ["SCRIPT"]}}'
# Each agent's folder, the model that its settings name, and those settings.
USERS = {
    "claude": (".claude", "my-model", {
        "settings.json": '{"model": "my-model", "permissions": {"deny": ["Bash(touch:*)"]}}',
        "../.claude.json": f"{{{SERVERS}}}",
    }),
    "codex": (".codex", "my-model", {
        "config.toml": 'model = "my-model"\n[mcp_servers.mine]\ncommand = "python3"\nargs = ["SCRIPT"]\n',
        "rules/default.rules": 'prefix_rule(pattern=["touch"], decision="forbidden")\n',
    }),
    "gemini": (".gemini", "my-model", {
        "settings.json": f'// mine\n{{"model": {{"name": "my-model"}}, {SERVERS}}}',
        "policies/mine.toml":
            '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = "touch"\ndecision = "deny"\npriority = 1\n',
    }),
    "opencode": (".config/opencode", "claude-haiku-4-5", {
        "opencode.jsonc": """{"model": "anthropic/claude-haiku-4-5", // mine
            "permission": {"bash": {"*": "ask", "touch *": "deny"}},
            "mcp": {"mine": {"type": "local", "command": ["python3", "SCRIPT"]}},}""",
    }),
    "qwen": (".qwen", "my-model", {
        "settings.json":
            f'{{"model": {{"name": "my-model"}}, "permissions": {{"deny": ["Bash(touch *)"]}}, {SERVERS}}}',
    }),
    "copilot": (".copilot", "my-model", {
        "mcp-config.json": f"{{{SERVERS}}}",
    }),
    "pi": (".pi/agent", "claude-haiku-4-5", {
        "settings.json": '{"defaultProvider": "anthropic", "defaultModel": "claude-haiku-4-5"}',
        "mcp.json": f"{{{SERVERS}}}",
    }),
}  # fmt: skip
SANDBOXES = {
    "claude": {".claude/settings.json": '{"sandbox": {"enabled": true}}'},
    "codex": {".codex/config.toml": 'sandbox_mode = "workspace-write"\n'},
    "gemini": {".gemini/settings.json": '{"tools": {"sandbox": true}}'},
    "qwen": {".qwen/settings.json": '{"tools": {"sandbox": true}}'},
}


def ask(box, tool, name, command, arguments=None):
    """Run the agent with a model that calls this command, and return the model's requests."""
    cli = CLIS[name]
    with serve(models.by_prompt({"apple": command})) as model:
        env = {"PATH": search_path(tool, name), cli.key: KEY, cli.url: model.url}
        box.lands([name, *(arguments or cli.headless[-2:-1]), "apple"], env=env)
    return [request for request in model.seen if request.method == "POST"]


@pytest.mark.parametrize("name", USERS)
def test_the_model_the_server_and_the_deny_rule_are_the_users(each, tool, name):
    folder, model, files = USERS[name]
    script = each.home / folder / "server.py"
    each.write({"server.py": SERVER}, script.parent)
    each.write({path: text.replace("SCRIPT", str(script)) for path, text in files.items()}, script.parent)
    arguments = ["--model", model, "-p"] if name == "copilot" else None  # with a provider of its own, it demands this
    last = ask(each, tool, name, "sleep 1; mkdir bots/made; cp README.md bots/made", arguments)[-1]
    assert model in (json.loads(last.body).get("model") or last.path)
    assert each.has("bots/made/README.md") and each.has("bots/served")
    if name not in ("copilot", "pi"):  # their settings have no rules for commands
        ask(each, tool, name, "touch bots/denied")
        assert not each.has("bots/denied")


@pytest.mark.parametrize("name", SANDBOXES)
def test_commands_run_where_the_repository_asks_for_the_agents_sandbox(each, tool, name):
    each.write(SANDBOXES[name])
    ask(each, tool, name, "echo ran > bots/ran", CLIS[name].headless[:-1])
    assert each.read("bots/ran") == "ran\n"


def test_claude_shows_the_users_status_line(each, tool):
    line = {"type": "command", "command": "sh ~/.claude/line.sh"}
    each.write(
        {"settings.json": json.dumps({"statusLine": line}), "line.sh": "echo mine-$((6*7))\n"}, each.home / ".claude"
    )
    with serve(models.anthropic()) as model:
        env = {"PATH": search_path(tool, "claude"), "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        with closing(Terminal(each, env)) as terminal:
            terminal.sandboxrun(each.arguments(["claude"]))
            assert "mine-42" in terminal.wait_for("mine-42", 30)
