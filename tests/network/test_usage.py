"""Counting tokens, and stopping at `limits.tokens`."""

import json

import h11
import pytest

from sandboxrun.network.plan import GuardPlan, Usage
from sandboxrun.network.usage import Meter
from sandboxrun.policy.keys import Limit
from tests.support.servers import serve

REQUEST = h11.Request(method="POST", target="/", headers=[("Host", "a"), ("Content-Length", "400")])
ANTHROPIC = {"input_tokens": 10, "cache_read_input_tokens": 15, "cache_creation_input_tokens": 5, "output_tokens": 1}
GEMINI = {"promptTokenCount": 30, "candidatesTokenCount": 4, "thoughtsTokenCount": 3, "totalTokenCount": 37}
CHAT = {"prompt_tokens": 30, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 20}}
STREAMS = {
    "anthropic": [{"message": {"usage": ANTHROPIC}}, {"usage": {"input_tokens": 10, "output_tokens": 7}}],
    "chat": [{"usage": None}, {"choices": [{"usage": {"prompt_tokens": 999}}]}, {"usage": CHAT}],
    "responses": [{"response": {"usage": {"input_tokens": 30, "output_tokens": 7}}}],
    "gemini": [{"usageMetadata": {"promptTokenCount": 30}}, {"usageMetadata": GEMINI}],
}


def counted(meter, content_type, data):
    reply = h11.Response(status_code=200, headers=[("Content-Type", content_type)])
    return meter.counting(REQUEST, reply, (data[at : at + 7] for at in range(0, len(data), 7)))


@pytest.mark.parametrize("api", STREAMS)
@pytest.mark.parametrize("content_type", ["text/event-stream; charset=utf-8", "application/json"])
def test_each_format_is_counted_once_however_it_is_cut(api, content_type):
    events = "".join(f"event: a\r\ndata: {json.dumps(event)}\r\n\r\n" for event in STREAMS[api]) + "data: [DONE]\n\n"
    data, meter = (events if "stream" in content_type else json.dumps(STREAMS[api])).encode(), Meter(GuardPlan())
    assert b"".join(counted(meter, content_type, data)) == data and meter.usage == Usage(30, 7)


def test_hanging_up_before_the_count_is_charged_by_size():
    meter = Meter(GuardPlan(tokens=Limit("limits.tokens", 1000)))
    next(body := counted(meter, "text/event-stream", b"data: {}\n\n"))
    body.close()
    assert meter.usage == Usage(100, 1)


def test_the_count_is_reported_and_a_limit_stops_the_run(box):
    with serve(lambda request: ("application/json", json.dumps({"usage": CHAT}).encode())) as server:
        policy = f"credentials: [{{env: KEY, upstream: '{server.url}', url_env: URL}}]\n"
        ask, env = """curl -s -d '{"stream": true}' $URL/chat/completions; """, {"KEY": "invented-0123456789"}
        result = box.run(2 * ask, policy, env=env)
        assert result.report["usage"] == {"input_tokens": 60, "output_tokens": 14} and "tokens: 60 in" in result.err
        assert "include_usage" not in str(server.seen)
        result = box.stays_out(5 * ask, policy + "limits: {tokens: 50}\n", 124, env=env)
    assert len(server.seen) == 4 and json.loads(server.seen[-1].body)["stream_options"] == {"include_usage": True}
    assert "limits.tokens" in result.err
