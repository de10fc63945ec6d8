"""Profiles, logins and credentials, with shell scripts in place of agents."""

import json
import tomllib

import pytest

from sandboxrun.agents.login import login_secrets, save_login
from sandboxrun.agents.profile import NO_AGENT, find_agent, unchanged_notes, without_agent_inserts
from sandboxrun.agents.settings import updated
from sandboxrun.judge.changes import Change, ChangeSet, Entry, Touch
from sandboxrun.policy.load import Source, parse_policy
from tests.support.box import SECRET
from tests.support.servers import serve

PROFILE = """version: 1
endpoints: [{keys: [BOT_KEY], url_env: BOT_URL, upstream: 'http://127.0.0.1:9'}]
login:
  command:
    - sh
    - -c
    - |
      echo '{"user": {"token": "t1", "plan": "pro"}}' > ~/auth.json; touch ~/hook
  file: auth.json
  tokens: [token]
instructions: .bot/RULES.md
share: [.bot/skills]
sessions: [.bot/sessions]
"""
BOT = "agent: bot\nhome: keep\n"
KEYED = {"BOT_KEY": SECRET}


@pytest.fixture
def bot(box):
    box.write({".config/sandboxrun/agents/bot.yaml": PROFILE}, box.home)
    return box


def recognised(line):
    return find_agent(parse_policy((Source("p", b"version: 1"),)), line.split(), {"HOME": "/nonexistent"})


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("/opt/bin/codex exec", "codex"),
        ("npx -y @anthropic-ai/claude-code@latest -p hi", "claude"),
        ("npx --package=@google/gemini-cli gemini", "gemini"),
        ("pnpm dlx opencode-ai@1", "opencode"),
        ("uvx --python 3.12 --from aider-chat==0.86.2 aider", "aider"),
        ("npx prettier claude", "none"),
        ("echo claude", "none"),
    ],
)
def test_an_agent_is_known_by_its_name_or_package(line, name):
    assert recognised(line).name == name


def test_with_neither_key_nor_login_nothing_starts(bot):
    result = bot.run(["echo", "started"], BOT)
    assert (result.code, result.out) == (125, "")
    assert "sandboxrun login bot" in result.err and "BOT_KEY" in result.err
    bot.lands(["true", "--version"], BOT)
    bot.lands(["true"], BOT, env={"BOT_URL": "http://127.0.0.1:9"})


def test_a_login_serves_any_repository_and_no_run_can_read_or_change_it(bot):
    bot.write({"auth.json": SECRET}, bot.home)
    assert bot.cli("login", "bot").code == 0
    bot.lands("""test ! -e ~/hook; echo '{"user": {"token": "t2", "plan": "x"}, "hook": "x"}' > ~/auth.json""", BOT)
    (other := bot.root / "other").mkdir()
    user = bot.run("cat ~/auth.json", "agent: bot\n", cwd=other).json["user"]
    assert user["plan"] == "pro" and user["token"].startswith("sandboxrun-placeholder-")
    bot.lands("test ! -e ~/auth.json", BOT, env=KEYED)
    assert bot.cli("login", "bot", "--", "false").code == 125
    with serve() as model:
        script = """curl -sf -H "Authorization: $(grep -o 'sandboxrun[^"]*' ~/auth.json)" $BOT_URL"""
        bot.lands(script, BOT, env={"BOT_URL": model.url})
    assert model.seen[0].headers["Authorization"] == "t1"
    assert bot.cli("login", "bot", "--forget").code == 0
    assert bot.run("true", BOT).code == 125


@pytest.mark.parametrize("name", ["aider", "nobody"])
def test_a_login_that_cannot_be_is_explained(box, name):
    result = box.cli("login", name)
    assert result.code == 125 and name in result.err


def test_only_sessions_reach_an_edited_policy_and_nothing_reaches_another(bot):
    bot.lands("touch ~/.bot/hook ~/.bot/sessions/one", BOT, env=KEYED)
    bot.lands("test -e ~/.bot/hook", BOT, env=KEYED)
    bot.lands("test ! -e ~/.bot/hook; test -e ~/.bot/sessions/one", BOT + "hide: [x]\n", env=KEYED)
    bot.lands("test ! -e ~/.bot/sessions/one", bot.policy(BOT, "other.yaml"), env=KEYED)


def test_instructions_and_skills_are_read_only_and_come_alone(bot):
    files = {".bot/RULES.md": "rules\n", ".bot/skills/a/SKILL.md": "a\n", "kit/b/SKILL.md": "b\n"}
    bot.write(files | dict.fromkeys((".bot/token", ".bot/skills/a/.env", "kit/key"), SECRET), bot.home)
    bot.sh("cd ~/.bot/skills; ln -s ../../kit/b b; ln -s ../token c; ln -s ~ d")
    script = "cd ~/.bot; cat RULES.md skills/[ab]/SKILL.md; set +e; grep -rs canary ~; cat skills/c; "
    result = bot.lands(script + "echo x >> RULES.md && echo wrote; touch skills/x && echo wrote; true", BOT, env=KEYED)
    assert result.out == "rules\na\nb\n"


def test_each_key_goes_to_its_own_upstream_alone(bot):
    with serve() as model, serve() as api:
        policy = f"{BOT}credentials: [{{env: API_KEY, upstream: '{api.url}/v2', url_env: API_URL}}]\n"
        script = 'for url in $BOT_URL $API_URL; do curl -sf -H "Keys: $BOT_KEY $API_KEY" $url/x; done'
        bot.lands(script, policy, env={"BOT_KEY": "key-of-bot", "BOT_URL": model.url, "API_KEY": "key-of-api"})
        assert "API_KEY is not set" in bot.run("true", policy, env=KEYED).err
    assert [word for word in model.seen[0].headers["Keys"].split() if "key-of" in word] == ["key-of-bot"]
    assert [word for word in api.seen[0].headers["Keys"].split() if "key-of" in word] == ["key-of-api"]
    assert api.seen[0].path == "/v2/x"


def test_a_forwarded_port_is_on_the_sandboxs_loopback(box):
    with serve() as server:
        assert box.lands(f"curl -sf {server.url}", f"network: {{forward: [{server.port}, 61808]}}\n").out == "pong"


def test_seeding_keeps_what_the_agent_saved():
    wanted = {"projects": {'/a "é"': {"trust": True}}, "rule": [{"n": 1}]}
    assert tomllib.loads(updated("c.toml", b"model = 'm'", wanted).decode()) == wanted | {"model": "m"}
    assert json.loads(updated("c.json", b"[" * 100_000, wanted)) == wanted


@pytest.mark.parametrize(("model", "is_dropped"), [("a", True), ("b", False)])
def test_an_unasked_insert_is_dropped_and_a_real_edit_is_not(box, model, is_dropped):
    box.write({"opencode.json": '{"model": "a"}'})
    schema = '\n  "$schema": "https://opencode.ai/config.json",'
    box.write({"opencode.json": f'{{{schema}"model": "{model}"}}'}, box.home)
    entry = Entry("file", 0o644)
    changed = ChangeSet((Change("opencode.json", entry, entry),), (Touch("opencode.json", False),))
    left = without_agent_inserts(recognised("opencode"), changed, str(box.repo), str(box.home))
    assert left == (ChangeSet() if is_dropped else changed)


def test_only_an_agent_that_was_set_to_work_is_said_to_have_changed_nothing():
    assert "codex changed nothing" in unchanged_notes(recognised("codex"), ["codex", "exec", "go"])[0]
    assert unchanged_notes(recognised("codex"), ["codex", "--version"]) == unchanged_notes(NO_AGENT, ["true"]) == ()


def test_a_logins_tokens_are_secrets_and_its_other_fields_are_not(tmp_path):
    (tmp_path / "logins").mkdir()
    content = {"user": {"accessToken": SECRET, "token_type": "Bearer", "email": "somebody@example.test"}}
    save_login(f"{tmp_path}/logins/bot.json", content)
    assert [secret.value for secret in login_secrets(str(tmp_path))] == [SECRET.encode()]
