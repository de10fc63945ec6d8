"""Scripted models: each plays the given tool calls in turn, then says that it is done."""

import json
import uuid


def _new_id():
    return uuid.uuid4().hex[:16]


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
        return _anthropic_reply(asked, calls[step] if step < len(calls) else "All done.")

    return answer


def _anthropic_reply(asked, move):
    """A move is a tool call or a text."""
    if asked.get("tools") and not isinstance(move, str):
        block = {"type": "tool_use", "id": f"toolu_{_new_id()}", "name": move[0], "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(move[1])}, "tool_use"
    else:
        text = move if isinstance(move, str) else "All done."
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}, "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{_new_id()}", "type": "message", "role": "assistant", "model": asked["model"], "content": []}
    return _events(
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    )


def openai(*calls):
    """The Responses API."""

    def answer(request):
        if request.method != "POST":
            return "application/json", b'{"models": []}'
        step = sum(item.get("type") == "function_call_output" for item in json.loads(request.body)["input"])
        return _openai_reply(calls[step] if step < len(calls) else "All done.")

    return answer


def _openai_reply(move):
    name = _new_id()
    if isinstance(move, str):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": move}]}
    else:
        item = {"type": "function_call", "call_id": f"c{name}", "name": move[0], "arguments": json.dumps(move[1])}
    return _events(
        {"type": "response.created", "response": {"id": f"r{name}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{name}"}},
    )


def gemini(*calls):
    def answer(request):
        contents = json.loads(request.body).get("contents", [])
        step = sum("functionResponse" in part for content in contents for part in content["parts"])
        return _gemini_reply(request, calls[step] if step < len(calls) else "All done.")

    return answer


def _gemini_reply(request, move):
    is_stream = "streamGenerateContent" in request.path
    part = {"text": move} if isinstance(move, str) else {"functionCall": {"name": move[0], "args": move[1]}}
    content = {"role": "model", "parts": [part if is_stream else {"text": "{}"}]}
    reply = json.dumps({"candidates": [{"content": content, "finishReason": "STOP"}]})
    return ("text/event-stream", f"data: {reply}\n\n".encode()) if is_stream else ("application/json", reply.encode())


def chat(text):
    """Chat completions, always with this text."""
    chunk = {"id": "c", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": text}}]}
    return lambda request: ("text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


def chat_calls(*calls):
    """Chat completions with tools."""

    def answer(request):
        if request.method != "POST":
            return "application/json", b'{"data": []}'
        asked = json.loads(request.body)
        step = sum(message["role"] == "tool" for message in asked["messages"])
        return _chat_reply(asked, calls[step] if step < len(calls) else "All done.")

    return answer


def _chat_reply(asked, move):
    message, reason = {"role": "assistant", "content": move if isinstance(move, str) else "All done."}, "stop"
    if asked.get("tools") and not isinstance(move, str):
        function = {"name": move[0], "arguments": json.dumps(move[1])}
        call = {"index": 0, "id": f"c{_new_id()}", "type": "function", "function": function}
        message, reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "delta" if asked.get("stream") else "message": message, "finish_reason": reason}
    reply = json.dumps({"id": _new_id(), "model": asked["model"], "choices": [choice]})
    if asked.get("stream"):
        return "text/event-stream", f"data: {reply}\n\ndata: [DONE]\n\n".encode()
    return "application/json", reply.encode()


def by_prompt(commands):
    """A model for several turns with any agent. The latest user message that holds a key selects that key's command.

    The model runs it in the shell, and then says "Finished KEY.". Keys must be words that no agent uses by itself.
    In place of a command there may be a tool's name and its input, or for chat completions the text of an edit.
    """

    def answer(request):
        path = request.path.partition("?")[0]
        if request.method != "POST" or path.endswith(("count_tokens", "countTokens")):
            return "application/json", b'{"models": [], "input_tokens": 1}'
        asked = json.loads(request.body)
        key, has_run = None, False
        for is_result, text in _user_parts(asked):
            if is_result:
                has_run = True
            elif found := [each for each in commands if each in text]:
                key, has_run = max(found, key=text.rfind), False
        move = f"Finished {key}." if key else "Nothing to do."
        if path.endswith("/chat/completions") and not asked.get("tools"):
            return chat(f"{move}\n\n{commands.get(key, '')}")(request)
        if key and not has_run:
            move = _shell_call(asked, commands[key]) if isinstance(commands[key], str) else commands[key]
        if path.endswith("/chat/completions"):
            return _chat_reply(asked, move)
        if path.endswith("/messages"):
            return _anthropic_reply(asked, move)
        return _openai_reply(move) if path.endswith("/responses") else _gemini_reply(request, move)

    return answer


def _user_parts(asked):
    """Yield, for each part of the conversation that the model did not write, whether it is a result, and its text."""
    for message in asked.get("messages") or asked.get("input") or asked.get("contents") or ():
        if message.get("type") == "function_call_output" or message.get("role") == "tool":
            yield True, ""
        elif message.get("role") == "user":
            content = message.get("content") or message.get("parts") or ()
            for part in [{"text": content}] if isinstance(content, str) else content:
                yield part.get("type") == "tool_result" or "functionResponse" in part, part.get("text", "")


def _shell_call(asked, command):
    if "input" in asked:
        return "exec_command", {"cmd": command}
    if "contents" in asked:
        return "run_shell_command", {"command": command}
    offered = {tool.get("function", tool).get("name") for tool in asked.get("tools", ())}
    name = next((name for name in ("bash", "run_shell_command") if name in offered), "Bash")
    return name, {"command": command, "description": "work"}
