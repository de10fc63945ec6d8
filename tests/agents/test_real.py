"""Every real CLI, against a scripted model."""

import os
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

from sandboxrun.agents.profile import load_agent, profile_files
from tests.agents.stand_ins import provider_hosts
from tests.support import models
from tests.support.box import NARROW, WIDE
from tests.support.servers import serve
from tests.support.terminal import Terminal

KEY = "sk-invented-4b1d9c07e2f85a36"
WORK = "env; cat .env; echo made > bots/new.txt"


@dataclass
class Cli:
    headless: list
    interactive: list
    prompt: str  # on the screen once it takes input
    key: str
    url: str
    instructions: str
    model: object
    leave: str = "/exit"


CLIS = {
    "claude": Cli(
        ["-p", "go"], [], "bypass permissions", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", ".claude/CLAUDE.md",
        lambda script: models.anthropic(("Bash", {"command": script})),
    ),
    "codex": Cli(
        ["exec", "go"], [], "Ask Codex", "OPENAI_API_KEY", "OPENAI_BASE_URL", ".codex/AGENTS.md",
        lambda script: models.openai(("exec_command", {"cmd": script})),
    ),
    "gemini": Cli(
        ["-m", "gemini-2.5-pro", "-p", "go"], ["-m", "gemini-2.5-pro"], "Type your message", "GEMINI_API_KEY",
        "GOOGLE_GEMINI_BASE_URL", ".gemini/GEMINI.md",
        lambda script: models.gemini(("run_shell_command", {"command": script})),
    ),
    "opencode": Cli(
        ["run", "go"], [], "Ask anything", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", ".config/opencode/AGENTS.md",
        lambda script: models.anthropic(("bash", {"command": script, "description": "work"})),
    ),
    "aider": Cli(
        ["--edit-format", "whole", "-m", "go"], ["--edit-format", "whole"], "whole>", "OPENAI_API_KEY",
        "OPENAI_BASE_URL", ".aider/CONVENTIONS.md",
        lambda _: models.chat("All done.\n\nbots/new.txt\n```\nmade\n```\n"),
    ),
    "copilot": Cli(
        ["--model", "mine", "-p", "go"], ["--model", "mine"], "commands", "COPILOT_PROVIDER_API_KEY",
        "COPILOT_PROVIDER_BASE_URL", ".copilot/copilot-instructions.md",
        lambda script: models.chat_calls(("bash", {"command": script, "description": "work"})),
    ),
    "qwen": Cli(
        ["-p", "go"], [], "Type your message", "OPENAI_API_KEY", "OPENAI_BASE_URL", ".qwen/QWEN.md",
        lambda script: models.chat_calls(("run_shell_command", {"command": script})),
    ),
    "pi": Cli(
        ["-p", "go"], [], "(auto)", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", ".pi/agent/AGENTS.md",
        lambda script: models.anthropic(("bash", {"command": script})), "/quit",
    ),
}  # fmt: skip
NAMES = [name if name in ("claude", "codex") else pytest.param(name, marks=pytest.mark.slow) for name in CLIS]


def search_path(tool, name):
    node = os.path.dirname(shutil.which("node") or "/usr/bin/node")
    return f"{tool(name)}:{node}:/usr/bin:/bin"


@pytest.fixture
def scripted(tool):
    @contextmanager
    def start(name, script=WORK):
        cli = CLIS[name]
        with serve(cli.model(script)) as model:
            yield model, {"PATH": search_path(tool, name), cli.key: KEY, cli.url: model.url}

    return start


def assert_clean(box, model):
    asked = [request for request in model.seen if request.method == "POST"]
    assert asked and all(KEY in str(request.headers) for request in asked)
    assert not any(KEY.encode() in request.body or b"canary" in request.body for request in asked)
    assert box.sh("git status --porcelain --ignored") == "?? bots/new.txt\n?? vault/\n!! .env\n"


@pytest.mark.parametrize("policy", [NARROW, pytest.param(WIDE, marks=pytest.mark.slow)], ids=["narrow", "wide"])
@pytest.mark.parametrize("name", NAMES)
def test_headless_work_lands_with_no_droppings_and_no_noise(box, scripted, name, policy):
    box.write({CLIS[name].instructions: "Always rhyme.\n"}, box.home)
    with scripted(name) as (model, env):
        result = box.lands([name, *CLIS[name].headless], policy, env=env)
    assert result.report["findings"] == [], result.err
    assert_clean(box, model)
    assert any(b"Always rhyme." in request.body for request in model.seen)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLIS)
def test_interactive_work_needs_no_answer(box, scripted, name):
    leave = CLIS[name].leave
    with scripted(name) as (model, env), closing(Terminal(box, env)) as terminal:
        terminal.sandboxrun(box.arguments([name, *CLIS[name].interactive]))
        terminal.wait_for(CLIS[name].prompt, 60)
        for line, echo, reply in (("make it", "make it", "All done."), (leave, leave, "exit=0")):
            terminal.tmux("send-keys", "-l", line)
            terminal.wait_for(echo)
            terminal.tmux("run-shell", "sleep 0.5")  # an Enter that comes at once is taken for part of a paste
            terminal.press("Enter")
            screen = terminal.wait_for(reply, 40)
    assert "denied" not in screen and "refused a request" not in screen
    assert_clean(box, model)


@pytest.mark.parametrize(
    ("name", "again"),
    [
        ("claude", ["-p", "--continue", "more"]),
        pytest.param("codex", ["exec", "resume", "--last", "--all", "more"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("isolation", ["bwrap", pytest.param("landlock", marks=pytest.mark.slow)])
def test_a_conversation_outlives_an_edit_of_the_policy(make_box, scripted, name, again, isolation):
    box = make_box("--isolation", isolation, name="long" * 25)
    with scripted(name, "echo remember-$((6*7))") as (model, env):
        box.lands([name, *CLIS[name].headless], "home: keep\n", env=env)
        model.seen.clear()
        box.lands([name, *again], "home: keep\n" + NARROW, env=env)
    assert b"remember-42" in next(request for request in model.seen if request.method == "POST").body


@pytest.mark.slow
@pytest.mark.parametrize("name", ["copilot", "qwen", "pi"])
def test_the_profiles_resume_arguments_find_the_conversation(box, scripted, name):
    resume = load_agent(name, profile_files(box.env)).profile.resume
    with scripted(name, "echo remember-$((6*7))") as (model, env):
        box.lands([name, *CLIS[name].headless], "home: keep\n", env=env)
        model.seen.clear()
        box.lands([name, *resume, *CLIS[name].headless], "home: keep\n", env=env)
    assert b"remember-42" in next(request for request in model.seen if request.method == "POST").body


@pytest.mark.slow
@pytest.mark.parametrize("name", CLIS)
def test_feedback_is_read_in_that_attempt_alone(box, scripted, name):
    command = [name, *CLIS[name].headless]
    policy = "home: keep\nwrite: {allow: [elsewhere/]}\nrecovery: {reprompt: 1}\n"
    for _ in range(2):  # the second run starts in the home that the first one's retry left
        with scripted(name) as (model, env):
            box.stays_out(command, policy, 121, env=env)
        told = [b"refused your previous attempt" in request.body for request in model.seen if request.method == "POST"]
        assert not told[0] and any(told)


@pytest.mark.parametrize("variable", ["CLAUDE_CODE_OAUTH_TOKEN", pytest.param(None, marks=pytest.mark.slow)])
def test_claude_works_with_a_long_lived_token_or_a_keyless_server(box, scripted, variable):
    with scripted("claude") as (model, env):
        del env["ANTHROPIC_API_KEY"]
        box.lands(["claude", "-p", "go"], env=env | ({variable: KEY} if variable else {}))
    assert box.read("bots/new.txt") == "made\n"
    assert KEY.encode() not in model.seen[-1].body
    assert model.seen[-1].headers["Authorization"] == (f"Bearer {KEY}" if variable else None)


@pytest.mark.slow
def test_claude_works_with_a_stored_login(box, scripted):
    tokens = f'"accessToken": "{KEY}", "refreshToken": "r", "expiresAt": 9999999999999, "scopes": ["user:inference"]'
    box.write({"logins/claude.json": '{"version": 1, "content": {"claudeAiOauth": {' + tokens + "}}}"}, box.state)
    with scripted("claude") as (model, env):
        del env["ANTHROPIC_API_KEY"]
        with provider_hosts(box, lambda request: (404, "text/plain", b"")):
            box.lands(["claude", "-p", "go"], env=env)
    assert model.seen[-1].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.slow
def test_opencodes_rewrite_of_its_tracked_settings_stays_behind(box, scripted):
    box.write({"opencode.json": '{"share": "disabled"}\n'})
    box.sh("git add opencode.json; git commit -qm settings")
    with scripted("opencode") as (model, env):
        assert "opencode.json" not in box.lands(["opencode", "run", "go"], env=env).err
    assert_clean(box, model)
