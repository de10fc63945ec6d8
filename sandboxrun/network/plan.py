"""What a run may reach, and the record of what it tried."""

from collections.abc import Mapping

from msgspec import Struct

from sandboxrun.policy.hosts import Allowlist


class Route(Struct, frozen=True):
    """A port inside the sandbox that stands for one upstream, and the keys added on the way there."""

    port: int
    upstream: str  # an http or https base URL, perhaps with a path
    secrets: dict[str, str]  # placeholder -> real value

    def __repr__(self) -> str:
        return f"Route(port={self.port}, ...)"  # keeps keys out of tracebacks and logs


class NetworkPlan(Struct, frozen=True):
    proxy_port: int
    allow: Allowlist
    routes: tuple[Route, ...]
    forwards: tuple[int, ...]  # ports of the host's loopback that appear on the sandbox's
    environ: Mapping[str, str]  # sandboxrun's own, for a company's proxy and CA bundle
    policy_file: str | None  # None under the default policy

    def __repr__(self) -> str:
        return f"NetworkPlan(proxy_port={self.proxy_port}, allow={self.allow}, routes={self.routes}, ...)"


class Contact(Struct, frozen=True):
    host: str
    port: int
    allowed: bool
    requests: int  # a tunnel that cannot be read counts as one
    bytes_sent: int
    bytes_received: int
