"""A stored login stays outside. The providers are stand-ins whose refresh tokens work once."""

import json
import time
from base64 import urlsafe_b64encode
from urllib.parse import parse_qsl

import pytest

from sandboxrun.agents.profile import load_agent, shipped_files
from tests.agents.stand_ins import provider_hosts
from tests.agents.test_real import CLIS, search_path
from tests.support import models
from tests.support.box import NARROW

MARK = "real7c1e94b05d"  # every real token holds it
CLAUDE = NARROW + "agent: claude\n"
PRELUDE = """
token() { sed 's/.*"'$1'": "\\([^"]*\\)".*/\\1/' ~/.claude/.credentials.json; }
ask() { curl -s -w ' %{http_code}\n' -H "Authorization: Bearer $(token ${2:-accessToken})" -d "${3:-x}" https://$1; }
"""
ASK = "ask api.anthropic.com/v1/messages"


def jwt(expires, signature):
    claims = {"exp": expires, "email": "dev@example.test", "jti": MARK}
    claims["https://api.openai.com/auth"] = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account"}
    payload = urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    return f"eyJhbGciOiJSUzI1NiJ9.{payload}.{signature}"


class Provider:
    def __init__(self, name="claude", model=None, lasts=3600, delay=0):
        self.name, self.model, self.delay, self.refreshes = name, model, delay, []
        self.issue(lasts)

    def issue(self, lasts):
        self.expires, number = int(time.time() + lasts), len(self.refreshes)
        self.access, self.refresh = f"access-{MARK}-{number}", f"refresh-{MARK}-{number}"
        self.access = jwt(self.expires, self.access) if self.name == "codex" else self.access

    def content(self):
        access, refresh, expires, identity = self.access, self.refresh, self.expires * 1000, jwt(self.expires, MARK)
        claude = {"accessToken": access, "refreshToken": refresh, "expiresAt": expires}
        tokens = {"access_token": access, "refresh_token": refresh, "id_token": identity}
        return {
            "claude": {"claudeAiOauth": claude | {"scopes": ["user:inference", "user:profile"]}},
            "codex": {
                "auth_mode": "chatgpt",
                "OPENAI_API_KEY": None,
                "tokens": tokens | {"account_id": "account"},
                "last_refresh": "2020-01-01T00:00:00Z",
            },
            "gemini": tokens | {"expiry_date": expires, "token_type": "Bearer"},
            "opencode": {"openai": {"type": "oauth", "access": access, "refresh": refresh, "expires": expires}},
        }[self.name]

    def __call__(self, request):
        if request.url.endswith("/token"):
            return self.renew(request)
        if request.headers["Authorization"] != f"Bearer {self.access}" or self.expires < time.time():
            return 401, "application/json", b"{}"
        if not self.model:
            reply = {"echo": [self.access, self.refresh], "usage": {"input_tokens": 30, "output_tokens": 4}}
            return 200, "application/json", json.dumps(reply).encode()
        if request.method == "POST" and request.url.endswith(("/messages", "/responses")):
            return 200, *self.model(request)
        if request.url.endswith(":streamGenerateContent"):
            request.body = json.dumps(json.loads(request.body)["request"])
            kind, event = self.model(request)
            return 200, kind, b'data: {"response": %s}\n\n' % event[6:].strip()
        account = {"models": [], "scope": "", "currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "p"}
        routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
        account["accounts"] = [{"id": "account"} | routing]
        return 200, "application/json", json.dumps(account).encode()

    def renew(self, request):
        is_json = "json" in request.headers["Content-Type"]
        fields = json.loads(request.body) if is_json else dict(parse_qsl(request.body.decode()))
        self.refreshes.append((request.url, is_json, fields))
        if fields["refresh_token"] != self.refresh:
            return 400, "application/json", json.dumps({"error": fields["refresh_token"]}).encode()
        self.issue(3600)
        time.sleep(self.delay)
        reply = {"access_token": self.access, "refresh_token": self.refresh, "expires_in": 3600}
        return 200, "application/json", json.dumps(reply).encode()


def store(box, name, content):
    box.write({f"logins/{name}.json": json.dumps({"version": 1, "content": content})}, box.state)


def signed_in(box, provider):
    store(box, provider.name, provider.content())
    return provider_hosts(box, provider)


def test_the_access_token_goes_to_the_conversation_alone_and_never_comes_back(box):
    script = f"""{PRELUDE} cat ~/.claude/.credentials.json; env; {ASK}; {ASK} refreshToken
    ask api.anthropic.com/api/oauth/claude_cli/create_api_key; ask api.bot.test/v1/messages
    ask platform.claude.com/v1/oauth/token refreshToken '{{"refresh_token": "planted"}}'"""
    with signed_in(box, provider := Provider()) as seen:
        before = (box.state / "logins/claude.json").read_text()
        result = box.lands(script, CLAUDE + "network: {allow: [api.anthropic.com, api.bot.test]}\n")
    lines = result.out.splitlines()[-5:]
    assert [line[-3:] for line in lines] == ["200", "401", "401", "401", "200"]
    assert json.loads(lines[-1][:-4])["access_token"].startswith("sandboxrun-placeholder-")
    assert [MARK in str(request.headers) for request in seen] == [True, False, False, False]
    assert MARK not in result.out + result.err and not provider.refreshes
    assert (box.state / "logins/claude.json").read_text() == before
    assert result.report["usage"] == {"input_tokens": 30, "output_tokens": 4}


def test_two_runs_that_need_a_refresh_at_once_share_one(box):
    with signed_in(box, provider := Provider(lasts=-1, delay=0.3)):
        runs = [box.paused(PRELUDE + "true", ASK, CLAUDE) for _ in range(2)]
        for run in runs:
            run.stdin.write("go\n")
            run.stdin.flush()
        outputs = [box.finish(run).out for run in runs]
    assert all(out.endswith(" 200\n") and MARK not in out for out in outputs), outputs
    assert len(provider.refreshes) == 1 and provider.refresh in (box.state / "logins/claude.json").read_text()


def test_a_refused_token_is_refreshed_and_the_request_is_sent_again(box):
    with signed_in(box, provider := Provider()) as seen:
        provider.access = "another"
        assert box.lands(PRELUDE + ASK, CLAUDE).out.endswith(" 200\n")
    assert [request.path for request in seen] == ["/v1/messages", "/v1/oauth/token", "/v1/messages"]


def test_a_refresh_that_fails_is_explained_and_not_repeated(box):
    with signed_in(box, provider := Provider(lasts=-1)):
        provider.refresh = "another"
        result = box.lands(f"{PRELUDE}{ASK}; {ASK}", CLAUDE)
    assert result.out == " 403\n 403\n" and len(provider.refreshes) == 1
    assert "answered 400" in result.err and "sandboxrun login claude" in result.err and MARK not in result.err


@pytest.mark.slow
def test_a_refresh_outlasts_the_run_that_began_it(box):
    with signed_in(box, provider := Provider(lasts=-1, delay=4)):
        box.lands(f"{PRELUDE}{ASK} & sleep 1.5", CLAUDE)
    assert provider.refreshes and provider.refresh in (box.state / "logins/claude.json").read_text()


@pytest.mark.parametrize("limit", ["turns: 1", "tokens: 40"])
def test_limits_count_with_a_login(box, limit):
    with signed_in(box, Provider()):
        result = box.stays_out(f"{PRELUDE}{ASK}; {ASK}; sleep 20", f"{CLAUDE}limits: {{{limit}}}\n", 124)
    assert f"limits.{limit.partition(':')[0]}" in result.blamed.values()


@pytest.mark.parametrize("file", [".claude/.credentials.json", "bot.json"])
def test_a_profile_without_keys_lends_only_the_access_token_on_its_routes(box, file):
    profile = f"""version: 1
endpoints: [{{keys: [K], url_env: U, upstream: 'https://api.anthropic.com', routes: [POST /v1/messages]}}]
login: {{command: [sh], file: {file}, tokens: [accessToken, refreshToken], hosts: [api.anthropic.com]}}"""
    box.write({".config/sandboxrun/agents/claude.yaml": profile}, box.home)
    script = f"{PRELUDE.replace('.claude/.credentials.json', file)}{ASK}; {ASK} refreshToken; ask api.anthropic.com/key"
    with signed_in(box, Provider()) as seen:
        assert MARK not in box.lands(script, CLAUDE).out
    assert [MARK in str(request.headers) for request in seen] == [True, False, False]


def for_opencode(model):
    """opencode needs more events and fields of the Responses API than codex does."""

    def answer(request):
        kind, stream = model(request)
        item = json.loads(stream.split(b"data: ")[2].partition(b"\n")[0])["item"] | {"id": "i", "status": "completed"}
        text = [{"type": "response.output_text.delta", "item_id": "i", "delta": "All done."}] * ("role" in item)
        added, done = (
            {"type": f"response.output_item.{x}", "output_index": 0, "item": item} for x in ("added", "done")
        )
        end = {"type": "response.completed", "response": {"usage": {"input_tokens": 1, "output_tokens": 1}}}
        return kind, "".join(f"data: {json.dumps(event)}\n\n" for event in (added, *text, done, end)).encode()

    return answer


def real_run(box, tool, name, *more):
    box.env["PATH"] = search_path(tool, name)
    return box.start(box.arguments([name, *CLIS[name].headless, *more], NARROW + "limits: {timeout: 40s}\n"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
def test_two_real_agents_work_on_an_expired_login(box, tool, name):
    script = "env; cat ~/.claude/.credentials.json ~/.codex/auth.json ~/.gemini/oauth* ~/.local/share/opencode/auth*"
    model, more = CLIS[name].model(script), []
    if name == "opencode":
        model = for_opencode(models.openai(("bash", {"command": script, "description": "work"})))
        more = ["-m", "openai/gpt-5.5"]
    with signed_in(box, provider := Provider(name, model, lasts=-1, delay=1)) as seen:
        results = [box.finish(run, "") for run in [real_run(box, tool, name, *more) for _ in range(2)]]
    for result in results:
        assert result.code == 0 and "All done." in result.out, result.out + result.err
        assert "refused a request" not in result.err and "denied" not in result.err, result.err
    bodies = [str(request.body) for request in seen if not request.url.endswith("/token")]
    assert any("placeholder-login" in body for body in bodies) and not any(MARK in body for body in bodies)
    assert len(provider.refreshes) == 1


@pytest.mark.slow
def test_codex_works_with_a_key_that_was_typed_into_its_sign_in(box, tool):
    provider = Provider("claude", CLIS["codex"].model("cat ~/.codex/auth.json"))
    store(box, "codex", {"auth_mode": "apikey", "OPENAI_API_KEY": provider.access})
    with provider_hosts(box, provider) as seen:
        result = box.finish(real_run(box, tool, "codex"), "")
    assert "All done." in result.out, result.err
    assert b"placeholder-login" in seen[-1].body and MARK.encode() not in seen[-1].body


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
def test_the_recipe_is_what_the_real_agent_sends_when_it_refreshes_by_itself(box, tool, name):
    login = load_agent(name, shipped_files()).profile.login
    model = for_opencode(models.openai()) if name == "opencode" else CLIS[name].model("true")
    provider, recipe = Provider(name, model, lasts=-1), login.keys[0].refresh
    more = {"opencode": "-m openai/gpt-5.5", "codex": "--disable enable_request_compression"}.get(name, "")
    script = f"mkdir -p $(dirname ~/{login.file}); cat > ~/{login.file}; "
    script += f"timeout 20 {name} {' '.join(CLIS[name].headless)} {more}"
    settings = "{GOOGLE_GENAI_USE_GCA: 'true', GEMINI_CLI_TRUST_WORKSPACE: 'true'}"
    policy = f"network: {{allow: {list(login.sign_in_hosts)}, guard: {{secrets: 'off'}}}}\nenv: {{set: {settings}}}\n"
    with provider_hosts(box, provider):
        result = box.run(script, policy, env={"PATH": search_path(tool, name)}, stdin=json.dumps(provider.content()))
    assert provider.refreshes, result.out + result.err
    url, is_json, fields = provider.refreshes[0]
    fields.pop("scope", None)  # without it, a token keeps the scopes that it has
    assert (f"https://{url}", is_json) == (recipe.url, recipe.format == "json")
    assert fields == {"grant_type": "refresh_token", "refresh_token": f"refresh-{MARK}-0"} | recipe.fields
