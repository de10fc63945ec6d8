"""The guard, which inspects what leaves the sandbox and what comes back. A run's connections share one guard."""

import re
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from tempfile import SpooledTemporaryFile

import h11
from msgspec import Struct

from sandboxrun.judge.findings import Finding, limit_reached
from sandboxrun.network import bodies
from sandboxrun.network.destinations import Refusal, malformed
from sandboxrun.network.headers import (
    content_encodings,
    content_length,
    has_body,
    header_values,
    header_words,
)
from sandboxrun.network.masking import mask, spellings_to_mask
from sandboxrun.network.plan import LOOPBACK, NetworkPlan
from sandboxrun.network.rewriting import INFLATABLE, Body
from sandboxrun.network.targets import Target
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import Destination, is_address, lists_exactly
from sandboxrun.policy.keys import Limit
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.secrets.detectors import find_shapes
from sandboxrun.secrets.scan import find_instructions

_MAX_BODY = 1 << 28  # the limit on a body that must be searched, where `max_body` sets none
_PASSIVE_BYTES = 1 << 20  # how much of a reply is searched in passive mode
_MAX_IN_MEMORY = 1 << 21
_ADDRESS_HEADERS = (b"host", b"origin", b"referer")  # they may name a local port, so only secrets count in them
_RULE = "network.guard."
_BINARY_TYPE = re.compile(rb"(image|audio|video|font)/|[^;]*(zip|octet-stream|x-tar|archive|x-git-.*-result)")
_FREE_PATH = re.compile(r"(count[-_]?tokens(:rawpredict)?|/models|/inference-profiles(/[^/]*)?)$")  # these are no turns
# Keys that we do not know may pass in these, so the list is narrower than that of `is_login_field`.
_TOKEN_HEADER = re.compile(rb"authorization|cookie|[\w-]*(?:token|api-?key)")
_URL_SIGNATURE = re.compile(rb"(?i)(?<=[?&])(?:x-(?:amz|goog)-[\w-]+|awsaccesskeyid|jwt|sig|signature|token)=[^&\s]*")


class _Peer(Struct, frozen=True):
    """The server with which the searched data is exchanged."""

    to: Destination
    is_model: bool = False
    is_tls: bool = False  # then the command may send what the policy has handed to it


class Guard:
    def __init__(self, plan: NetworkPlan, traffic: TrafficLog) -> None:
        self._plan, self._rules, self._traffic = plan, plan.guard, traffic
        self._settings = settings = plan.guard.settings
        self._modes = {
            "secrets": settings.secrets.value,
            "injection": settings.injection.value,
            "ssrf": settings.ssrf.value,
        }
        self._given = spellings_to_mask(plan.guard.given)
        self._lock = threading.Lock()
        self._recent: deque[float] = deque()
        self._turns, self._refusals = count(1), count(1)
        self._searches = threading.Semaphore(2)  # more at once would gain nothing under the GIL, and cost memory

    def check_connection(self, to: Destination) -> None:
        """Check a tunnel or a forwarded port before it opens. A host name can leak a secret to its DNS server."""
        self._admit(to)
        self._search(_Peer(to), [to.host.encode()], ("secrets",))

    def uncount_connection(self) -> None:
        """Take a tunnel out of the rate limit once it turns out to carry HTTP, whose requests count one by one."""
        with self._lock:
            if self._recent:
                self._recent.pop()

    def count_refusal(self, refusal: Refusal) -> None:
        limit = self._settings.ban_after
        if limit and refusal.status < 500 and (number := next(self._refusals)) == max(limit.value, 1):
            message = f"stopped after {number} refused request{'s' * (number > 1)}"
            self._rules.stop(Finding(limit.key, "hold", message, None, limit.source))

    def outbound(self, target: Target, request: h11.Request, body: Body) -> Body:
        to, peer = target.url.to, _peer_of(target)
        self._admit(to)
        self._count_turn(target, request)
        names = [name for name, mode in self._modes.items() if mode != "off"]
        self._search_head(peer, target.url.path, request, names)
        if not has_body(request):
            return body
        self._check_type(to, request)
        limit = self._settings.max_body or Limit(_RULE + "max_body", _MAX_BODY, text="256MiB")
        if not names and not self._settings.max_body:
            return body
        try:
            if content_length(request) > limit.value:
                raise bodies.TooLarge
            return self._search_whole(peer, request, body, names, limit.value)
        except bodies.TooLarge:
            problem = f"a body larger than {limit.text}, or one that inflates to more; {limit.key} sets this limit"
            raise _refusal(413, to, problem, limit.key) from None

    def check_message(self, target: Target, message: bytes, *, is_outbound: bool) -> None:
        """Search a message of a WebSocket."""
        if is_outbound and (limit := self._settings.max_body) and len(message) > limit.value:
            raise _refusal(413, target.url.to, f"a message larger than {limit.text}", limit.key)
        self._search(_peer_of(target), bodies.windows([message]), self._modes if is_outbound else ("injection",))

    def inbound(self, target: Target, reply: h11.Response, body: Body) -> Body:
        """Search a reply for prompt injection. A model's reply is searched only if it comes back as a tool's result."""
        to, mode = target.url.to, self._modes["injection"]
        kind = b"".join(header_words(reply, b"content-type"))
        if mode == "off" or target.is_model:
            return body
        if mode == "passive":
            return body if _BINARY_TYPE.match(kind) else self._search_afterwards(to, body)
        if kind.startswith(b"text/event-stream") and not header_words(reply, b"content-encoding"):
            return self._search_each_chunk(to, body)
        try:
            return self._search_whole(_Peer(to), reply, body, ["injection"], _MAX_BODY)
        except bodies.TooLarge:
            raise Refusal(403, f"refused a reply from {to}: it is too large to read", to, _RULE + "injection") from None

    def _admit(self, to: Destination) -> None:
        if self._rules.is_locked_out(to):
            raise Refusal(403, f"denied {to}: lockdown is on", to, "lockdown")
        if limit := self._settings.requests_per_minute:
            with self._lock:
                now = time.monotonic()
                while self._recent and self._recent[0] <= now - 60:
                    self._recent.popleft()
                if len(self._recent) >= limit.value:
                    raise _refusal(429, to, f"more than {limit.text} a minute", limit.key)
                self._recent.append(now)

    def _count_turn(self, target: Target, request: h11.Request) -> None:
        to, limit = target.url.to, self._rules.turns
        path = target.url.path.partition("?")[0].lower()
        is_free = request.method in (b"HEAD", b"OPTIONS") or _FREE_PATH.search(path)
        if limit and target.has_turns and not is_free and next(self._turns) > limit.value:
            self._rules.stop(limit_reached(limit))
            raise _refusal(403, to, "no turn is left", limit.key)

    def _check_type(self, to: Destination, request: h11.Request) -> None:
        kinds = [value.decode("latin-1") for value in header_values(request, b"content-type")] or [""]
        for listed_types in self._settings.content_types:
            for kind in (kind.partition(";")[0].strip().lower() for kind in kinds):
                if not any(matches_wildcards(pattern.lower(), kind) for pattern in listed_types.value):
                    raise _refusal(415, to, "its content type is not listed", _RULE + "content_types")

    def _search_head(self, peer: _Peer, path: str, request: h11.Request, names: list[str]) -> None:
        lines = [(name, b"%s: %s" % (name, value)) for name, value in request.headers if name not in _ADDRESS_HEADERS]
        whole = rest = b" \n".join((path.encode(), *(line for _, line in lines)))
        if peer.is_tls:  # a server's own tokens and signed URLs look like keys, so only known values count in those
            others = (line for name, line in lines if not _TOKEN_HEADER.fullmatch(name))
            rest = _URL_SIGNATURE.sub(b"", b" \n".join((path.encode(), *others)))
        if rest != whole:
            self._search(peer, [whole], ("secrets",), shapes=False)
        self._search(peer, [rest], names)
        address = (request.method, peer.to.host.encode(), *header_values(request, *_ADDRESS_HEADERS))
        self._search(peer, [b" ".join(address)], ("secrets",))

    def _search_whole(
        self, peer: _Peer, head: h11.Request | h11.Response, body: Body, names: list[str], max_size: float
    ) -> Body:
        """Buffer the whole body and search it, both raw and decompressed, before any of it is passed on."""
        to, encodings = peer.to, content_encodings(head)
        enforced = [name for name in names if self._modes[name] == "enforce"]
        with ExitStack() as on_failure:
            file = on_failure.enter_context(SpooledTemporaryFile(_MAX_IN_MEMORY))
            for chunk in bodies.at_most(body, max_size):
                file.write(chunk)
            if enforced and encodings and encodings not in INFLATABLE:
                raise Refusal(403, f"refused a body for {to}: its encoding cannot be read", to, _RULE + enforced[0])
            self._search(peer, bodies.windows(bodies.read_from_start(file)), names)
            # A body may be compressed without saying so.
            inflate = bodies.inflate if enforced and encodings else bodies.inflate_leniently
            inflated = bodies.at_most(inflate(bodies.read_from_start(file)), max_size)
            try:
                self._search(peer, bodies.windows(inflated), names)
            except zlib.error:
                raise malformed("its compressed body is damaged") from None
            on_failure.pop_all()
        return bodies.read_and_close(file)

    def _search_afterwards(self, to: Destination, body: Body) -> Body:
        """Pass the body on without delay, and search its start once it has ended."""
        seen = bytearray()
        try:
            for chunk in body:
                seen += chunk[: _PASSIVE_BYTES - len(seen)]
                yield chunk
        finally:
            inflated = next(bodies.windows(bodies.inflate_leniently([bytes(seen)]), _PASSIVE_BYTES), b"")
            self._search(_Peer(to), [inflated or bytes(seen)], ("injection",))

    def _search_each_chunk(self, to: Destination, body: Body) -> Body:
        tail = b""
        for chunk in body:
            self._search(_Peer(to), [tail + chunk], ("injection",))
            tail = (tail + chunk)[-1024:]
            yield chunk

    def _search(self, peer: _Peer, pieces: Iterable[bytes], names: Iterable[str], *, shapes: bool = True) -> None:
        to, active = peer.to, [name for name in names if self._modes[name] != "off"]
        for piece in pieces:
            with self._searches:
                hits = list(self._hits(peer, piece, active, shapes))
            for name, what, may_pass in hits:
                if self._modes[name] == "enforce" and not may_pass:
                    raise Refusal(403, f"blocked traffic with {to}: it holds {what}", to, _RULE + name, "hold")
                message = f"would have blocked traffic with {to}: it holds {what}"
                self._traffic.report(_RULE + name, (to, what), message)

    def _hits(self, peer: _Peer, piece: bytes, names: list[str], shapes: bool) -> Iterator[tuple[str, str, bool]]:
        """Yield each detector's name, what it found, and whether that may pass even when the detector is enforced."""
        views, is_model = list(self._views(peer, piece)), peer.is_model
        for view in views if "secrets" in names else ():
            yield from (("secrets", what, False) for what in self._rules.find_known(view))
            yield from (("secrets", what, is_model) for what in {hit.what for hit in find_shapes(view)} if shapes)
        if is_model:  # a prompt is full of instructions, so only the tool results in it count
            if not self._injection_and_ssrf(views, names, is_model):
                return
            views = list(bodies.decodings(bodies.tool_results(piece)))
        yield from ((name, what, False) for name, what in self._injection_and_ssrf(views, names, is_model))

    def _views(self, peer: _Peer, piece: bytes) -> Iterator[bytes]:
        """Yield the piece and its decodings, less the values that the command may send."""
        given = self._given if peer.is_tls else []
        return (mask(view, given) for view in bodies.decodings(mask(piece, given)))

    def _injection_and_ssrf(self, views: list[bytes], names: list[str], is_model: bool) -> list[tuple[str, str]]:
        def is_harmless(to: Destination) -> bool:
            # A model can act only inside the sandbox, where loopback is the sandbox's own.
            return self._is_listed(to) or (is_model and _is_own_host(to.host))

        found = []
        for view in views:
            if "injection" in names and (hits := find_instructions(view)):
                found.append(("injection", hits[0].what))
            if "ssrf" in names and (address := bodies.internal_address(view, is_harmless)):
                found.append(("ssrf", f"the internal address {address}"))
        return found

    def _is_listed(self, to: Destination) -> bool:
        own_ports = (self._plan.proxy_port, *self._plan.forwards, *(gateway.port for gateway in self._plan.gateways))
        return lists_exactly(self._plan.allow, to) or (to.host in LOOPBACK and to.port in own_ports)


def _peer_of(target: Target) -> _Peer:
    return _Peer(target.url.to, target.is_model, target.url.tls and not target.gateway)


def _is_own_host(host: str) -> bool:
    """Tell whether a parsed host stands for whichever machine uses it."""
    if is_address(host):
        return host.startswith("127.") or host in ("::1", "0.0.0.0", "::")
    return host.rpartition(".")[2] == "localhost"


def _refusal(status: int, to: Destination, reason: str, rule: str) -> Refusal:
    return Refusal(status, f"refused a request to {to}: {reason}", to, rule)
