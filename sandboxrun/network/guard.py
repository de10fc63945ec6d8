"""The guard on what leaves the sandbox, and on what comes back. One for each run, shared by its connections."""

import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count

import h11

from sandboxrun.judge.findings import Finding, limit_reached
from sandboxrun.network import bodies
from sandboxrun.network.bodies import READABLE, inflate
from sandboxrun.network.destinations import Refusal, malformed
from sandboxrun.network.plan import LOOPBACK, NetworkPlan
from sandboxrun.network.rewriting import Body, listed
from sandboxrun.network.targets import Target
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import Destination, lists_exactly, permits
from sandboxrun.policy.keys import Limit
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.secrets.detectors import find_shapes
from sandboxrun.secrets.scan import find_instructions

MAX_BODY = 1 << 28  # without `max_body`, for a body that is to be read
MAX_INFLATED = 1 << 25
_PASSIVE_BYTES = 1 << 20  # how much of a reply is read when nothing depends on it
_RULE = "network.guard."
_UNREAD_TYPES = (b"image/", b"audio/", b"video/", b"font/", b"application/zip", b"application/octet-stream")


class Guard:
    def __init__(self, plan: NetworkPlan, traffic_log: TrafficLog) -> None:
        self._plan, self._rules, self._traffic_log = plan, plan.guard, traffic_log
        self._settings = settings = plan.guard.settings
        self._modes = {
            "secrets": settings.secrets.value,
            "injection": settings.injection.value,
            "ssrf": settings.ssrf.value,
        }
        self._lock = threading.Lock()
        self._recent: deque[float] = deque()
        self._turns, self._refusals = count(1), count(1)
        self._readers = threading.Semaphore(2)  # more would gain nothing under the interpreter's lock, and cost memory

    def is_locked_out(self, to: Destination) -> bool:
        exempt = self._rules.lockdown()
        return exempt is not None and not permits((exempt,), to)

    def connection(self, to: Destination) -> None:
        """Before a tunnel or a forwarded port is opened. A name can carry a secret to whoever serves its zone."""
        self._admit(to)
        self._search(to, [to.host.encode()], ("secrets",))

    def forget_connection(self) -> None:
        """A tunnel has turned out to carry HTTP, whose requests are counted one by one."""
        with self._lock:
            if self._recent:
                self._recent.pop()

    def refused(self, refusal: Refusal) -> None:
        limit = self._settings.ban_after
        if limit and refusal.status < 500 and (number := next(self._refusals)) == max(limit.value, 1):
            message = f"stopped after {number} refused request{'s' * (number > 1)}"
            self._rules.stop(Finding(limit.key, "hold", message, None, limit.source))

    def outbound(self, target: Target, request: h11.Request, body: Body) -> Body:
        to, is_model = target.url.to, bool(target.route and target.route.is_model)
        self._admit(to)
        self._count_turn(target, request)
        names = [name for name, mode in self._modes.items() if mode != "off"]
        head = [
            target.url.path.encode(),
            *(b"%s: %s" % pair for pair in request.headers if pair[0] not in _OWN_ADDRESS),
        ]
        self._search(to, [b" \n".join(head)], names, is_model)
        self._search(
            to, [b" ".join((request.method, to.host.encode(), *_own_address(request)))], ("secrets",), is_model
        )
        length = int(next(iter(listed(request, b"content-length")), 0))
        if not (length or listed(request, b"transfer-encoding")):
            return body
        self._check_type(to, request)
        limit = self._settings.max_body or Limit(_RULE + "max_body", MAX_BODY, text="256MiB")
        if not names and not self._settings.max_body:
            return body
        try:
            if length > limit.value:
                raise bodies.TooLarge
            held = bodies.Spool(bodies.at_most(body, limit.value))
            self._read(to, held, request, names, min(limit.value, MAX_INFLATED), is_model)
        except bodies.TooLarge:
            problem = f"a body larger than {limit.text}, or one that inflates too far"
            raise Refusal(413, f"refused a request to {to}: {problem}", to, limit.key) from None
        return held.drain()

    def inbound(self, target: Target, reply: h11.Response, body: Body) -> Body:
        """What a model says is not fetched content; it is read when it comes back as a tool's result."""
        to, mode, kind = target.url.to, self._modes["injection"], b"".join(listed(reply, b"content-type"))
        if mode == "off" or (target.route and target.route.is_model):
            return body
        if mode == "passive":
            return body if kind.startswith(_UNREAD_TYPES) else self._tapped(to, body)
        if kind.startswith(b"text/event-stream") and not listed(reply, b"content-encoding"):
            return self._searched_as_it_flows(to, body)
        try:
            held = bodies.Spool(bodies.at_most(body, MAX_BODY))
            self._read(to, held, reply, ["injection"], MAX_INFLATED)
        except bodies.TooLarge:
            raise Refusal(403, f"refused a reply from {to}: it is too large to read", to, _RULE + "injection") from None
        return held.drain()

    def _admit(self, to: Destination) -> None:
        if self.is_locked_out(to):
            raise Refusal(403, f"denied {to}: lockdown is on", to, "lockdown")
        if limit := self._settings.requests_per_minute:
            with self._lock:
                now = time.monotonic()
                while self._recent and self._recent[0] <= now - 60:
                    self._recent.popleft()
                if len(self._recent) >= limit.value:
                    raise Refusal(429, f"refused a request to {to}: more than {limit.text} a minute", to, limit.key)
                self._recent.append(now)

    def _count_turn(self, target: Target, request: h11.Request) -> None:
        path, limit = target.url.path.partition("?")[0].lower(), self._rules.turns
        is_aside = request.method in (b"HEAD", b"OPTIONS") or path.endswith(("count_tokens", "counttokens", "/models"))
        if limit and target.route and target.route.has_turns and not is_aside and next(self._turns) > limit.value:
            self._rules.stop(limit_reached(limit))
            raise Refusal(403, f"refused a request to {target.url.to}: no turn is left", target.url.to, limit.key)

    def _check_type(self, to: Destination, request: h11.Request) -> None:
        kinds = [value.decode("latin-1") for name, value in request.headers if name == b"content-type"] or [""]
        for listed_types in self._settings.content_types:
            for kind in (kind.partition(";")[0].strip().lower() for kind in kinds):
                if not any(matches_wildcards(pattern.lower(), kind) for pattern in listed_types.value):
                    problem = "its content type is not listed"
                    raise Refusal(415, f"refused a request to {to}: {problem}", to, _RULE + "content_types")

    def _read(
        self,
        to: Destination,
        held: bodies.Spool,
        head: h11.Request | h11.Response,
        names: list[str],
        max_inflated: float,
        is_model: bool = False,
    ) -> None:
        encodings = [each for each in listed(head, b"content-encoding") if each != b"identity"]
        enforced = [name for name in names if self._modes[name] == "enforce"]
        try:
            if enforced and (len(encodings) > 1 or not set(encodings) <= set(READABLE)):
                raise Refusal(403, f"refused a body for {to}: its encoding cannot be read", to, _RULE + enforced[0])
            self._search(to, bodies.windows(held), names, is_model)
            inflated = inflate(held) if enforced and encodings else bodies.as_far_as_it_inflates(held)  # or undeclared
            self._search(to, bodies.windows(bodies.at_most(inflated, max_inflated)), names, is_model)
        except BaseException as error:
            held.close()
            if isinstance(error, zlib.error):
                raise malformed("its compressed body is damaged") from None
            raise

    def _tapped(self, to: Destination, body: Body) -> Body:
        """Holds nothing back."""
        seen = bytearray()
        try:
            for chunk in body:
                seen += chunk[: _PASSIVE_BYTES - len(seen)]
                yield chunk
        finally:
            inflated = next(bodies.windows(bodies.as_far_as_it_inflates([bytes(seen)])), b"")
            self._search(to, [bytes(seen), inflated], ("injection",))

    def _searched_as_it_flows(self, to: Destination, body: Body) -> Body:
        tail = b""
        for chunk in body:
            self._search(to, [tail + chunk], ("injection",))
            tail = (tail + chunk)[-1024:]
            yield chunk

    def _search(self, to: Destination, pieces: Iterable[bytes], names: Iterable[str], is_model: bool = False) -> None:
        active = [name for name in names if self._modes[name] != "off"]
        for piece in pieces:
            with self._readers:
                hits = list(self._hits(piece, active, is_model))
            for name, what, may_pass in hits:
                if self._modes[name] == "enforce" and not may_pass:
                    raise Refusal(403, f"blocked traffic with {to}: it holds {what}", to, _RULE + name, "hold")
                self._traffic_log.tell(
                    _RULE + name, (to, what), f"would have blocked traffic with {to}: it holds {what}"
                )

    def _hits(self, piece: bytes, names: list[str], is_model: bool) -> Iterator[tuple[str, str, bool]]:
        """Each detector's name, what it saw, and whether that passes even when enforced."""
        views = list(bodies.decodings(piece))
        for view in views if "secrets" in names else ():
            yield from (("secrets", what, False) for what in self._rules.find_known(view))
            yield from (("secrets", what, is_model) for what in {hit.what for hit in find_shapes(view)})
        if is_model:  # its own prompt is full of instructions
            views = list(bodies.decodings(bodies.tool_results(piece))) if self._found(views, names) else []
        yield from ((name, what, False) for name, what in self._found(views, names))

    def _found(self, views: list[bytes], names: list[str]) -> list[tuple[str, str]]:
        found = []
        for view in views:
            if "injection" in names and (hits := find_instructions(view)):
                found.append(("injection", hits[0].what))
            if "ssrf" in names and (address := bodies.internal_address(view, self._is_listed)):
                found.append(("ssrf", f"the internal address {address}"))
        return found

    def _is_listed(self, to: Destination) -> bool:
        own_ports = (self._plan.proxy_port, *self._plan.forwards, *(route.port for route in self._plan.routes))
        return lists_exactly(self._plan.allow, to) or (to.host in LOOPBACK and to.port in own_ports)


_OWN_ADDRESS = (b"host", b"origin", b"referer")


def _own_address(request: h11.Request) -> list[bytes]:
    return [value for name, value in request.headers if name in _OWN_ADDRESS]
