"""Bedrock, Vertex and Azure, against stand-ins that check the credentials."""

import hashlib
import hmac
import json
import re
import zlib
from base64 import b64encode
from urllib.parse import quote

import pytest

from sandboxrun.agents.profile import load_agent, shipped_files
from sandboxrun.agents.providers import find_providers
from tests.agents.stand_ins import provider_hosts
from tests.agents.test_real import CLIS, search_path
from tests.support.box import NARROW
from tests.support.servers import serve

MARK = "real5e2b90c7d1a4"  # every secret holds it
CLAUDE = NARROW + "agent: claude\n"
WORK = "env; cat ~/.claude/settings.json ~/.codex/config.toml; echo made > bots/new.txt"
AWS = {"AWS_ACCESS_KEY_ID": f"id-{MARK}", "AWS_SECRET_ACCESS_KEY": f"key-{MARK}", "AWS_SESSION_TOKEN": f"s-{MARK}"}
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global", "ANTHROPIC_VERTEX_PROJECT_ID": "mine"}
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"


def has_valid_signature(request):
    """Signature Version 4, worked out without botocore."""
    pattern = (
        r"AWS4-HMAC-SHA256 Credential=(.*?)/(\d+/eu-west-1/bedrock/aws4_request), SignedHeaders=(.*), Signature=(.*)"
    )
    if not (found := re.fullmatch(pattern, request.headers["Authorization"] or "")):
        return False
    key_id, scope, names, signature = found.groups()
    path, _, query = request.path.partition("?")
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(
        (request.method, quote(path), query, headers, names, hashlib.sha256(request.body).hexdigest())
    )
    text = (
        f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    )
    key = f"AWS4{AWS['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    sent = key_id, request.headers["X-Amz-Security-Token"], signature
    return sent == (AWS["AWS_ACCESS_KEY_ID"], AWS["AWS_SESSION_TOKEN"], key.hex())


def frame(event):
    fields = {b":event-type": b"chunk", b":content-type": b"application/json", b":message-type": b"event"}
    headers = b"".join(bytes([len(n)]) + n + b"\7" + len(v).to_bytes(2) + v for n, v in fields.items())
    payload = json.dumps({"bytes": b64encode(event).decode()}).encode()
    start = (16 + len(headers) + len(payload)).to_bytes(4) + len(headers).to_bytes(4)
    whole = start + zlib.crc32(start).to_bytes(4) + headers + payload
    return whole + zlib.crc32(whole).to_bytes(4)


def claude_model(is_authorized):
    def answer(request):
        if not is_authorized(request):
            return 403, "application/json", b"{}"
        if request.method == "GET":
            return 404, "application/json", b"{}"
        asked = {"model": "m", "messages": []} | json.loads(request.body)
        kind, events = CLIS["claude"].model(WORK)(type(request)(path="/messages", body=json.dumps(asked)))
        if request.url.endswith("/invoke-with-response-stream"):
            return 200, "application/vnd.amazon.eventstream", b"".join(map(frame, re.findall(rb"data: (.*)", events)))
        return 200, kind, events

    return answer


def works(box, tool, name, answer, env, *more):
    with provider_hosts(box, answer) as seen:
        result = box.lands([name, *CLIS[name].headless, *more], env=env | {"PATH": search_path(tool, name)})
    assert result.report["findings"] == [] and box.read("bots/new.txt") == "made\n", result.err
    assert b"HTTPS_PROXY" in seen[-1].body and not any(MARK.encode() in request.body for request in seen)
    return result, seen[-1]


def test_only_a_conversation_is_signed_and_its_stream_is_counted(box):
    pytest.importorskip("botocore")
    model = claude_model(has_valid_signature)

    def answer(request):
        return (200, "text/plain", str(request.headers).encode()) if request.url.endswith("invoke") else model(request)

    script = f"""env; for path in model/{quote(ARN, ":")}/invoke-with-response-stream model/m/invoke async-invoke
    do curl -s -w '\n=%{{http_code}}\n' -d '{{}}' $ANTHROPIC_BEDROCK_BASE_URL/$path; done"""
    headers = {"ANTHROPIC_CUSTOM_HEADERS": f"X-Stage: production\nX-Team-Key: t-{MARK}", "ANTHROPIC_API_KEY": MARK}
    with provider_hosts(box, answer) as seen:
        result = box.lands(script, CLAUDE, env=AWS | BEDROCK | headers)
    assert re.findall(r"(?m)^=(\d+)$", result.out) == ["200", "200", "403"] and len(seen) == 2
    assert MARK not in result.out and "production" in result.out and "ANTHROPIC_API_KEY" not in result.out
    assert seen[0].headers["X-Team-Key"] == f"t-{MARK}"
    assert result.report["usage"] == {"input_tokens": 1, "output_tokens": 1}


def test_claudes_own_settings_can_name_its_server_and_key(box):
    with serve() as server:
        settings = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": MARK, "ANTHROPIC_CUSTOM_HEADERS": "A: b"}
        box.write({".claude/settings.json": json.dumps({"env": settings})}, box.home)
        ask = 'curl -s -H "Authorization: Bearer $ANTHROPIC_AUTH_TOKEN" $ANTHROPIC_BASE_URL/v1/models'
        result = box.lands(f"env; cat ~/.claude/settings.json; {ask}", CLAUDE)
    assert (server.seen[0].headers["Authorization"], server.seen[0].headers["A"]) == (f"Bearer {MARK}", "b")
    assert MARK not in result.out and "runs without" not in result.err


@pytest.mark.parametrize(
    ("arguments", "is_chosen"),
    [("-p work", True), ("exec --profile=work go", True), ("-pwork", True), ("-p other", False), ("work", False)],
)
def test_codexs_profile_option_chooses_the_provider(tmp_path, arguments, is_chosen):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text('[model_providers.mine]\nbase_url = "https://api.bot.test"')
    (tmp_path / ".codex/work.config.toml").write_text('model_provider = "mine"')
    argv = ["codex", *arguments.split()]
    (endpoint,) = find_providers(load_agent("codex", shipped_files()), argv, {"HOME": str(tmp_path)}, ()).endpoints
    assert endpoint.upstream == ("https://api.bot.test" if is_chosen else "https://api.openai.com/v1")


@pytest.mark.parametrize(
    ("agent", "env", "named"),
    [
        ("claude", BEDROCK, "sandboxrun[bedrock]"),
        ("claude", VERTEX, "sandboxrun[vertex]"),
        ("claude", {"CLAUDE_CODE_USE_FOUNDRY": "1"}, "ANTHROPIC_FOUNDRY_API_KEY"),
        ("claude", {"CLAUDE_CODE_USE_MANTLE": "true"}, "CLAUDE_CODE_USE_MANTLE"),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, "GOOGLE_API_KEY"),
        ("codex", {}, "amazon-bedrock"),
    ],
)
def test_a_provider_that_cannot_be_served_is_never_replaced(box, agent, env, named):
    box.write({".codex/config.toml": 'model_provider = "amazon-bedrock"'}, box.home)
    box.launch_after("sys.modules.update(botocore=None, google=None)")
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), MARK)
    result = box.run("echo started", f"agent: {agent}\n", env=env | keys)
    assert (result.code, result.out) == (125, "") and named in result.err


@pytest.mark.slow
@pytest.mark.parametrize("model", ["", ARN])
def test_claude_works_on_bedrock_as_its_own_settings_choose(box, tool, model):
    settings = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_PROFILE": "work"} | ({"ANTHROPIC_MODEL": model} if model else {})
    profile = "[profile work]\nregion = eu-west-1\n" + "".join(f"{key.lower()} = {AWS[key]}\n" for key in AWS)
    box.write({".claude/settings.json": json.dumps({"env": settings}), ".aws/config": profile}, box.home)
    result, last = works(box, tool, "claude", claude_model(has_valid_signature), {})
    assert last.url.startswith("bedrock-runtime.eu-west-1.amazonaws.com/model/" + model[:3])
    assert result.report["usage"]["output_tokens"] >= 2 and "runs without" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "header", "host"),
    [
        (BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": MARK}, "Authorization", "bedrock-runtime.eu-west-1.amazonaws.com"),
        (
            BEDROCK | {"CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "ANTHROPIC_AUTH_TOKEN": MARK}
            | {"ANTHROPIC_BEDROCK_BASE_URL": "https://api.bot.test/bedrock"},
            "Authorization", "api.bot.test/bedrock",
        ),
        (
            {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "mine", "ANTHROPIC_FOUNDRY_API_KEY": MARK},
            "x-api-key", "mine.services.ai.azure.com/anthropic/v1/messages",
        ),
        ({"ANTHROPIC_API_KEY": "invented", "ANTHROPIC_CUSTOM_HEADERS": f"X-Key: {MARK}"}, "X-Key", "api.anthropic.com"),
    ],
    ids=["bedrock", "own-gateway", "foundry", "headers"],
)  # fmt: skip
def test_claude_works_with_a_key_for_a_cloud(box, tool, env, header, host):
    model = claude_model(lambda request: (request.headers[header] or "").removeprefix("Bearer ") == MARK)
    assert works(box, tool, "claude", model, env)[1].url.startswith(host)


@pytest.mark.slow
def test_claude_works_on_vertex(box, tool):
    token = json.dumps({"access_token": f"token-{MARK}", "expires_in": 3600}).encode()
    with serve(lambda request: ("application/json", token)) as tokens:
        account = {"type": "service_account", "client_email": "bot@example.test", "token_uri": tokens.url}
        account["private_key"] = box.sh("openssl genrsa 2048")
        box.write({"account.json": json.dumps(account)}, box.home)
        model = claude_model(lambda request: request.headers["Authorization"] == f"Bearer token-{MARK}")
        env = VERTEX | {"GOOGLE_APPLICATION_CREDENTIALS": str(box.home / "account.json")}
        last = works(box, tool, "claude", model, env)[1]
    assert last.url.startswith("aiplatform.googleapis.com/v1/projects/mine/locations/global/") and len(tokens.seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("--profile", "work")])
def test_codex_works_on_azure(box, tool, more):
    choice = 'model_provider = "azure"\nmodel = "my-deployment"\n'
    settings = """[model_providers.azure]
base_url = "https://mine.openai.azure.com/openai"
env_key = "AZURE_OPENAI_API_KEY"
query_params = { api-version = "preview" }"""
    box.write({".codex/config.toml": ("" if more else choice) + settings, ".codex/work.config.toml": choice}, box.home)
    env = {"AZURE_OPENAI_API_KEY": MARK, "OPENAI_API_KEY": "another-key", "OPENAI_BASE_URL": "https://api.bot.test"}
    last = works(box, tool, "codex", lambda request: (200, *CLIS["codex"].model(WORK)(request)), env, *more)[1]
    assert json.loads(last.body)["model"] == "my-deployment"
    assert (last.headers["Host"], last.path) == ("mine.openai.azure.com", "/openai/responses?api-version=preview")
    assert last.headers["Authorization"] == f"Bearer {MARK}"


@pytest.mark.slow
def test_gemini_works_on_vertex_with_a_key(box, tool):
    env = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_API_KEY": MARK, "GOOGLE_CLOUD_PROJECT": "mine"}
    last = works(box, tool, "gemini", lambda request: (200, *CLIS["gemini"].model(WORK)(request)), env)[1]
    assert (last.headers["Host"], last.headers["x-goog-api-key"]) == ("aiplatform.googleapis.com", MARK)
