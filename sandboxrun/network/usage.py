"""Counting a model's tokens, as the replies of the Anthropic, OpenAI, Gemini and Bedrock APIs state them."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import h11
import msgspec

from sandboxrun.judge.findings import limit_reached
from sandboxrun.network.bodies import read_whole
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.headers import content_length, header_words
from sandboxrun.network.plan import GuardPlan, Usage
from sandboxrun.network.rewriting import Body
from sandboxrun.policy.hosts import Destination

_MAX_BYTES = 1 << 25  # of a reply that is not streamed, or of one event
_BYTES_PER_TOKEN = 4
_FRAME_BYTES = 16  # of an empty frame in an AWS event stream
# The fields of each group add up. No API has fields of the same meaning under two of these names.
_INPUT_FIELDS = (
    "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "prompt_tokens", "promptTokenCount",
    "toolUsePromptTokenCount",
)  # fmt: skip
_OUTPUT_FIELDS = ("output_tokens", "completion_tokens", "candidatesTokenCount", "thoughtsTokenCount")


class _Frame(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes")


class Meter:
    """The tokens of a run's requests. A run's connections share one meter."""

    def __init__(self, plan: GuardPlan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self.usage = Usage()

    def check(self, to: Destination) -> None:
        """Refuse with 403 once the tokens are spent. Agents would retry a 429 for minutes."""
        if (limit := self._plan.tokens) and self.usage.input_tokens + self.usage.output_tokens > limit.value:
            raise Refusal(403, f"refused a request to {to}: no tokens are left", to, limit.key)

    def asking_for_usage(self, to: Destination, request: h11.Request, body: Body) -> tuple[h11.Request, Body]:
        """Under a limit, ask for the count in a stream of OpenAI's chat API, which otherwise has none."""
        is_chat = unquote_to_bytes(request.target.partition(b"?")[0]).lower().rstrip(b"/").endswith(b"/completions")
        if not (self._plan.tokens and is_chat and request.method == b"POST"):
            return request, body
        data = read_whole(body, 8 * _MAX_BYTES, to)
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
            if bytes(fields.get("stream", b"null")) not in (b"null", b"false"):
                data = msgspec.json.encode(fields | {"stream_options": {"include_usage": True}})
        framing = (b"content-length", b"transfer-encoding")
        headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in framing]
        headers.append((b"Content-Length", b"%d" % len(data)))
        return h11.Request(method=request.method, target=request.target, headers=headers), iter([data])

    def counting(self, request: h11.Request, reply: h11.Response, body: Body) -> Body:
        """Count each part of a reply before the command gets it, so that it cannot end before the limit is seen."""
        kind = b"".join(header_words(reply, b"content-type"))
        is_framed = kind.startswith(b"application/vnd.amazon.eventstream")
        is_stream = is_framed or kind.startswith(b"text/event-stream")
        counts, pending, size = dict[str, int](), bytearray(), 0
        try:
            for chunk in body:
                size += len(chunk)
                pending += chunk if len(pending) < _MAX_BYTES else b""
                is_stream = is_stream or pending.startswith((b"event:", b"data:"))  # some servers name no type
                if is_framed:
                    documents = _take_frames(pending)
                else:
                    documents = _take_documents(pending, is_stream) if not is_stream or b"\n" in chunk else []
                for document in documents:
                    self._count(counts, document)
                yield chunk
        except GeneratorExit, OSError, Refusal:
            # A command that hangs up before the count arrives has still spent the tokens.
            if self._plan.tokens and is_stream and not counts:
                sent = content_length(request)
                self._add(sent // _BYTES_PER_TOKEN, size // _BYTES_PER_TOKEN)
            raise

    def _count(self, counts: dict[str, int], document: bytes) -> None:
        """Add what a document tells beyond `counts`. The numbers in the events of a stream are totals so far."""
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            for usage in _usages_in(msgspec.json.decode(document)):
                news = {name: value - counts.get(name, 0) for name, value in usage.items() if type(value) is int}
                news = {name: more for name, more in news.items() if more > 0}
                counts |= {name: counts.get(name, 0) + more for name, more in news.items()}
                self._add(*(sum(news.get(name, 0) for name in names) for names in (_INPUT_FIELDS, _OUTPUT_FIELDS)))

    def _add(self, sent: int, received: int) -> None:
        with self._lock:
            self.usage = usage = Usage(self.usage.input_tokens + sent, self.usage.output_tokens + received)
        if (limit := self._plan.tokens) and usage.input_tokens + usage.output_tokens > limit.value:
            self._plan.stop(limit_reached(limit))


def _take_documents(pending: bytearray, is_stream: bool) -> list[bytes]:
    """Return the JSON texts that may be complete and may state a usage. The events of a stream are taken out."""
    if not is_stream:
        return [bytes(pending)] if pending[-64:].rstrip().endswith((b"}", b"]")) and b'"usage' in pending else []
    lines = bytes(pending[: (end := pending.rfind(b"\n") + 1)]).splitlines()
    del pending[:end]
    return [line[5:] for line in lines if line.startswith(b"data:") and b'"usage' in line]


def _take_frames(pending: bytearray) -> list[bytes]:
    """Take the whole frames out of an AWS event stream, and return the model's events that they carry in base64."""
    documents = []
    while len(pending) >= (size := max(int.from_bytes(pending[:4]), _FRAME_BYTES)):
        payload = pending[12 + int.from_bytes(pending[4:8]) : size - 4]  # between the headers and the checksum
        del pending[:size]
        with suppress(msgspec.DecodeError, RecursionError):
            documents.append(msgspec.json.decode(payload, type=_Frame).data)
    return documents


def _usages_in(document: object) -> Iterator[dict[str, object]]:
    """Yield the token counts in a reply.

    Only the places that the APIs use are searched, since a reply's text or tool call could hold such a key too.
    """
    for item in document if isinstance(document, list) else [document]:
        for part in (item, item.get("message"), item.get("response")) if isinstance(item, dict) else ():
            if isinstance(part, dict) and isinstance(usage := part.get("usage") or part.get("usageMetadata"), dict):
                yield usage
