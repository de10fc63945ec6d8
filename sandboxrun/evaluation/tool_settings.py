"""The commands in the settings that the host obeys by merely opening, installing or committing."""

import re
from collections.abc import Iterator
from typing import Any

from sandboxrun.evaluation.manifests import parse_json, strings_in
from sandboxrun.judge.builtin import LEFTHOOK_FILES

# The settings files, as paths from the folder in which their commands run. A star stands for every file in a folder.
SETTINGS = (
    *LEFTHOOK_FILES,
    *"""
    .claude/settings.json .claude/settings.local.json .claude/hooks/* .mcp.json .cursor/hooks.json .cursor/mcp.json
    .gemini/settings.json .codex/config.toml .codex/hooks.json opencode.json opencode.jsonc .aider.conf.yml
    .vscode/tasks.json .vscode/mcp.json .zed/settings.json .devcontainer.json .devcontainer/devcontainer.json
    .pre-commit-config.yaml .pre-commit-config.yml prek.toml .husky/* .githooks/* .huskyrc .huskyrc.json
    .lintstagedrc .lintstagedrc.json .simple-git-hooks.json .npmrc .yarnrc .yarnrc.yml .cargo/config .cargo/config.toml
    .envrc mise.toml .mise.toml
    """.split(),  # noqa: SIM905
)
_ALL_COMMANDS = (".huskyrc", ".lintstagedrc", ".simple-git-hooks")
_JSON_KEYS = ("command", "run", "initializeCommand", "apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "path")
_KEYS = (
    "run|entry|command|args|id|notify|lint-cmd|test-cmd|yarnPath|yarn-path|path|script-shell|node-options|git"
    "|onload-script|rustc|rustc-wrapper|rustc-workspace-wrapper|runner|linker|enter|cd|postinstall|source"
)
# A key of YAML, TOML or an ini file, and its value: a list in brackets, or the line and those that are indented more.
_ENTRY = (
    rf"(?m)^(?P<indent>[ \t]*)(?P<dash>- )?(?:[\w-]*\.)*(?P<key>{_KEYS})(?:[ \t]*[:=]|[ \t])[ \t]*"
    r"(?P<value>\[[^][]*\]|'''(?s:.*?)'''|\"\"\"(?s:.*?)\"\"\"|.*(?:\n+(?P=indent)(?(dash)  )(?:[ \t]|- (?!\w+:)).*)*)"
)


def is_shell(name: str, text: str) -> bool:
    if text.startswith("#!"):
        return bool(re.match(r"#!.*\b(?:ba|da|z|k)?sh\b", text))
    return name == ".envrc" or name.endswith((".sh", ".bash")) or ("." not in name and "\0" not in text)


def commands_in(name: str, text: str) -> list[str]:
    """Return the shell commands of a settings file or a hook. `name` is its entry in SETTINGS."""
    if name.endswith("*") or name == ".envrc":
        return [text]
    if (data := parse_json(text)) is None:
        return _entries(text)
    if name.startswith(_ALL_COMMANDS):
        return list(strings_in(data))
    return list(_json_commands(_run_on_opening(data) if name == ".vscode/tasks.json" else data))


def _run_on_opening(data: dict[str, Any]) -> list[Any]:
    tasks = [task for task in data["tasks"] if isinstance(task, dict)] if isinstance(data.get("tasks"), list) else []
    found = [task for task in tasks if "folderOpen" in strings_in(task.get("runOptions"))]
    for task in found:
        needed = list(strings_in(task.get("dependsOn")))
        found += [other for other in tasks if other.get("label") in needed and other not in found]
    return [*found, *({"command": f"npm run {task['script']}"} for task in found if "script" in task)]


def _json_commands(data: object) -> Iterator[str]:
    pending = [data]
    for each in pending:
        if isinstance(each, list):
            pending += each
        elif isinstance(each, dict):
            pending += each.values()
            folder = "".join(f"cd {cwd};" for cwd in strings_in(each.get("cwd")))
            for key in each.keys() & _JSON_KEYS:
                yield folder + " ".join(strings_in([each[key], each.get("args")]))


def _entries(text: str) -> list[str]:
    commands = [""]
    for match in re.finditer(_ENTRY, text):
        key, value = match["key"], match["value"]
        if value.startswith(("[", ">")) or key == "args":
            value = " ".join(re.sub(r"[][,>]|(?<!\S)- ", " ", value).split())
        if key == "args":
            commands[-1] += f" {value}" if commands[-1] else ""
        else:  # an id starts another hook of pre-commit, whose arguments do not belong to the command before it
            commands.append({"id": "", "node-options": f"node {value}"}.get(key, value))
    return commands
