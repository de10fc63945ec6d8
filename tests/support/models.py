"""Scripted models: each plays the given tool calls in turn, then says that it is done."""

import json


def _events(*events):
    return "text/event-stream", "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()


def anthropic(*calls):
    """Each call is a tool's name and its input."""

    def answer(request):
        if not request.path.partition("?")[0].endswith("/messages"):
            return "application/json", b'{"input_tokens": 1}'
        asked = json.loads(request.body)
        blocks = [block for m in asked["messages"] if isinstance(m["content"], list) for block in m["content"]]
        step = sum(block["type"] == "tool_result" for block in blocks)
        if asked.get("tools") and step < len(calls):
            block = {"type": "tool_use", "id": f"toolu_{step}", "name": calls[step][0], "input": {}}
            delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(calls[step][1])}, "tool_use"
        else:
            block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": "All done."}, "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "model": asked["model"], "content": []}
        return _events(
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        )

    return answer


def openai(*calls):
    """The Responses API."""

    def answer(request):
        if request.method != "POST":
            return "application/json", b'{"models": []}'
        step = sum(item.get("type") == "function_call_output" for item in json.loads(request.body)["input"])
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "All done."}]}
        if step < len(calls):
            name, arguments = calls[step]
            item = {"type": "function_call", "call_id": f"c{step}", "name": name, "arguments": json.dumps(arguments)}
        return _events(
            {"type": "response.created", "response": {"id": f"r{step}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"r{step}"}},
        )

    return answer


def gemini(*calls):
    def answer(request):
        contents = json.loads(request.body).get("contents", [])
        step = sum("functionResponse" in part for content in contents for part in content["parts"])
        is_stream = "streamGenerateContent" in request.path
        part = {"text": "All done." if is_stream else "{}"}
        if is_stream and step < len(calls):
            part = {"functionCall": {"name": calls[step][0], "args": calls[step][1]}}
        reply = json.dumps({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})
        return (
            ("text/event-stream", f"data: {reply}\n\n".encode()) if is_stream else ("application/json", reply.encode())
        )

    return answer


def chat(text):
    """Chat completions, always with this text."""
    chunk = {"id": "c", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": text}}]}
    return lambda request: ("text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
