"""The routes of an agent's gateway."""

import pytest
from msgspec.structs import replace

from sandboxrun.agents.profile import load_agent, profile_files
from sandboxrun.network.plan import Gateway
from sandboxrun.network.routes import RequestLine, check_route, route_fault
from tests.network.rig import GATEWAY, KEY, PLACEHOLDER, plan
from tests.support.servers import serve as serve_model

SHIPPED = profile_files({"HOME": "/nonexistent"})
ROUTES = ("POST /v1/messages", "GET /v1/models/*", "POST /v1/models/*:countTokens")


@pytest.mark.parametrize(
    "line",
    [
        "POST /v1/messages?beta=true", "POST /v1/messages/", "GET /v1/models/a-4.5:8b",
        "POST /v1/models/a%3AcountTokens", "GET /v1/models/arn%3Aaws:bedrock:eu-west-1::foundation-model%2Fa.b-v1:0",
    ],
)  # fmt: skip
def test_a_listed_route_passes(line):
    assert route_fault(ROUTES, RequestLine(*line.split(), ["x-stainless-helper-method"])) is None


@pytest.mark.parametrize(
    "line",
    [
        "GET /v1/messages", "post /v1/messages", "POST /v1/Messages", "POST /v1/messages/batches", "POST /",
        "DELETE /v1/models/a", "GET /v1/models/a/b", "GET /v1/models/", "POST /v1/files?/v1/messages",
        "GET /v1/models/..", "GET /v1/models/%2e%2E", "GET /v1/models/..%2ffiles", "GET /v1/models/..%252ffiles",
        "GET /v1/models/..\\files", "GET /v1/models/..;", "POST /v1//messages", "POST /v1/./messages",
        "POST /v1/models/a:delete#:countTokens", "POST /v1/models/a%3f:countTokens", "GET /v1/models/a%00",
        "GET /v1/models/a?_method=DELETE", "GET /v1/models/a?b=c&%24httpMethod=DELETE",
        "GET /v1/models/a%2Fb", "GET /v1/models/arn:aws:a%2F..", "GET /v1/models/arn:aws:a%2Fb%2Fc",
    ],
)  # fmt: skip
def test_another_or_an_ambiguous_route_does_not(line):
    assert route_fault(ROUTES, RequestLine(*line.split()))


@pytest.mark.parametrize("text", ["/v1/messages", "POST v1", "post /a", "POST /a/../b", "GET /**", "GET /a?b"])
def test_a_route_that_could_only_mislead_is_an_error(text):
    with pytest.raises(ValueError, match="a method and a plain path"):
        check_route(text)


def test_a_refused_request_goes_nowhere_and_is_explained(serve, start):
    gateways = (Gateway(GATEWAY, "http://api.test/base", {PLACEHOLDER: KEY}, routes=ROUTES),)
    rig, sent = start(replace(plan(), gateways=gateways), server := serve()), {"X-Api-Key": PLACEHOLDER}
    assert rig.get("/v1/files", GATEWAY, sent).status == 403
    assert rig.get(f"http://127.0.0.1:{GATEWAY}/v1/batches", headers=sent).status == 403
    assert rig.get("/v1/files", headers=sent, sock=rig.tunnel(f"localhost:{GATEWAY}")).status == 403
    assert rig.get("/v1/models/a", GATEWAY, sent | {"X-HTTP-Method-Override": "DELETE"}).status == 403
    assert not rig.dialled and "GET /v1/files is not among the `routes`" in rig.told() and "batches" in rig.told()
    assert rig.get("/v1/models/a", GATEWAY, sent).status == 200
    assert [(path, headers["X-Api-Key"]) for path, headers, _ in server.seen] == [("/base/v1/models/a", KEY)]


@pytest.mark.parametrize("name", sorted(SHIPPED))
def test_every_shipped_endpoint_lists_routes_below_its_path(name):
    for endpoint in load_agent(name, SHIPPED).profile.endpoints:
        assert endpoint.routes and all(route.split()[1].startswith(endpoint.path + "/") for route in endpoint.routes)


def test_only_a_profile_that_lists_routes_is_limited(box):
    profile = "version: 1\nendpoints: [{keys: [K], url_env: ANTHROPIC_BASE_URL, upstream: 'http://127.0.0.1:9'}]\n"
    box.write({".config/sandboxrun/agents/bot.yaml": profile}, box.home)
    script = "for u in $ANTHROPIC_BASE_URL $U; do curl -s -o /dev/null -w '%{http_code} ' $u/v1/files; done"
    with serve_model() as server:
        granted = f"credentials: [{{env: T, upstream: '{server.url}', url_env: U}}]\n"
        env = {"ANTHROPIC_BASE_URL": server.url, "T": "invented-key"}
        assert box.lands(script, f"agent: claude\n{granted}", env=env).out == "403 200 "
        assert box.lands(script, f"agent: bot\n{granted}", env=env).out == "200 200 "
