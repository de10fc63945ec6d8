"""What a run may reach, and the record of what it tried."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec import Struct, field

from sandboxrun.judge.findings import Finding
from sandboxrun.policy.hosts import Allowlist, HostRule
from sandboxrun.policy.layers import Limit

Mode = Literal["enforce", "passive", "off"]
LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Route(Struct, frozen=True):
    """A port inside the sandbox that stands for one upstream, and the keys added on the way there."""

    port: int
    upstream: str  # an http or https base URL, perhaps with a path
    secrets: dict[str, str]  # placeholder -> real value
    is_model: bool = False
    has_turns: bool = False  # its requests count for `limits.turns`

    def __repr__(self) -> str:
        return f"Route(port={self.port}, ...)"  # keeps keys out of tracebacks and logs


class GuardPlan(Struct, frozen=True):
    """Its functions are called from the connections' threads."""

    modes: dict[str, Mode] = field(
        default_factory=lambda: {"secrets": "enforce", "injection": "passive", "ssrf": "passive"}
    )
    requests_per_minute: Limit | None = None
    max_body: Limit | None = None
    content_types: tuple[tuple[str, ...], ...] = ()  # one list for each layer that has one
    ban_after: Limit | None = None
    turns: Limit | None = None
    find_known: Callable[[bytes], Iterable[str]] = lambda data: ()  # describes each known secret in the data
    lockdown: Callable[[], tuple[HostRule, ...] | None] = lambda: None  # what is exempt, while it is on
    stop: Callable[[Finding], None] = lambda finding: None


class NetworkPlan(Struct, frozen=True):
    proxy_port: int
    allow: Allowlist
    routes: tuple[Route, ...]
    forwards: tuple[int, ...]  # ports of the host's loopback that appear on the sandbox's
    environ: Mapping[str, str]  # sandboxrun's own, for a company's proxy and CA bundle
    policy_file: str | None  # None under the default policy
    quiet: tuple[str, ...] = ()  # hosts that the agent always tries: still denied and recorded, but with no warning
    guard: GuardPlan = field(default_factory=GuardPlan)
    local: dict[int, str] = {}  # the allowed ports of the host's loopback, which NO_PROXY keeps from the proxy

    def __repr__(self) -> str:
        return f"NetworkPlan(proxy_port={self.proxy_port}, allow={self.allow}, routes={self.routes}, ...)"


class Contact(Struct, frozen=True):
    host: str
    port: int
    allowed: bool
    requests: int  # a tunnel that cannot be read counts as one
    bytes_sent: int
    bytes_received: int
