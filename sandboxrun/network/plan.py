"""What a run may reach, worked out from its policy, and the keys that stay outside."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count

from msgspec import Struct, field
from msgspec.structs import replace
lazy import h11

from sandboxrun.errors import PolicyError, UsageError
from sandboxrun.judge.findings import Finding
from sandboxrun.policy import hosts
from sandboxrun.policy.hosts import Allowlist, Destination, HostEntry, HostRule, parse_rules
from sandboxrun.policy.items import Credential
from sandboxrun.policy.keys import Layer, Limit, Rule
from sandboxrun.policy.schema import GuardSettings, Policy

type Headers = Mapping[bytes, bytes]  # by their names in lower case

LOOPBACK = ("127.0.0.1", "::1", "localhost")
LOCKDOWN_SECONDS = 0.25  # how often open connections are checked against lockdown
_FIRST_PORT = 61808  # above the kernel's ephemeral port range
CERTIFICATE, KEY = "certificate.pem", "key.pem"  # the files of an authority


class Signer:
    """Credentials that change during a run or depend on the request. The threads of all connections share them."""

    def sign(self, plan: NetworkPlan, request: h11.Request, body: bytes, refused: h11.Request | None) -> Headers:
        """Return the headers to set; an empty one is removed. `refused` is the same request, which has got a 401."""
        raise NotImplementedError

    def hidden(self) -> Iterable[str]:
        """Return the values that no reply may show."""
        raise NotImplementedError

    def wait(self) -> None:
        """Wait for a renewal that is under way, if its result must not be lost."""


class Gateway(Struct, frozen=True):
    """A port inside the sandbox that stands for one upstream, and the keys added on the way there."""

    port: int
    upstream: str  # an http or https base URL, perhaps with a path
    secrets: dict[str, str]  # the real value of each placeholder
    is_model: bool = False
    has_turns: bool = False  # its requests count for `limits.turns`
    routes: tuple[str, ...] = ()  # the only methods and paths that pass, if any are listed
    signers: tuple[Signer, ...] = ()

    def __repr__(self) -> str:
        return f"Gateway(port={self.port}, ...)"  # keeps keys out of tracebacks and logs


class HostKey(Struct, frozen=True):
    """Keys that the proxy adds on the way to some hosts."""

    rules: tuple[HostRule, ...]
    secrets: Mapping[str, str]  # the real value of each placeholder
    is_model: bool = False
    has_turns: bool = False  # its requests count for `limits.turns` and `limits.tokens`
    is_required: bool = True  # without it, a host that is listed as opaque just gets no key
    signers: tuple[Signer, ...] = ()
    answer: bytes = b""  # JSON with which the proxy answers these requests itself

    def __repr__(self) -> str:
        return f"HostKey(rules={self.rules}, ...)"


class Usage(Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0


class GuardPlan(Struct, frozen=True):
    """What the guard enforces. The functions are called from the threads of the connections."""

    settings: GuardSettings = field(default_factory=lambda: GuardSettings([Layer("", "", {}, {})]))
    turns: Limit | None = None
    tokens: Limit | None = None
    given: tuple[bytes, ...] = ()  # the values that the policy hands to the command, which it may send over TLS
    find_known: Callable[[bytes], Iterable[str]] = lambda data: ()  # describes each known secret in the data
    lockdown: Callable[[], tuple[HostRule, ...] | None] = lambda: None  # the exempt hosts, while lockdown is on
    stop: Callable[[Finding], None] = lambda finding: None

    def is_locked_out(self, to: Destination) -> bool:
        exempt = self.lockdown()
        return exempt is not None and not hosts.permits((exempt,), to)


class NetworkPlan(Struct, frozen=True):
    proxy_port: int
    allow: Allowlist
    gateways: tuple[Gateway, ...]
    forwards: tuple[int, ...]  # ports of the host's loopback that appear on the sandbox's
    environ: Mapping[str, str]  # sandboxrun's own environment, which may name a corporate proxy and a CA bundle
    policy_file: str | None  # None under the default policy
    quiet: tuple[str, ...] = ()  # hosts that the agent always tries: still denied and recorded, but with no warning
    guard: GuardPlan = field(default_factory=GuardPlan)
    local: dict[int, str] = {}  # the allowed ports of the host's loopback, which NO_PROXY keeps from the proxy
    variables: dict[str, str] = {}  # these point the command to the proxy and the gateways

    narrowed_by: tuple[str, ...] = ()  # the file of each list in `allow` but the first
    implied: tuple[HostRule, ...] = ()  # what every list in `allow` permits, whether its file says so or not
    current_hosts: Callable[[], Allowlist] | None = None  # the lists of the files, if they can change during the run

    keys: tuple[HostKey, ...] = ()
    opaque: tuple[HostRule, ...] = ()
    authority: str = ""  # the folder of the certificate authority that the sandbox trusts

    @property
    def reaches_hosts(self) -> bool:
        """Whether the proxy can come to permit any host, so that the command may need to trust our certificates."""
        return self.policy_file is None or bool(self.allow[0] or self.gateways)

    def refreshed(self) -> NetworkPlan:
        if not self.current_hosts:
            return self
        return replace(self, allow=tuple(rules + self.implied for rules in self.current_hosts()))

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.proxy_port, *(gateway.port for gateway in self.gateways), *self.forwards, *self.local)

    def spare_port(self, taken: Sequence[int]) -> int:
        return next(port for port in count(_FIRST_PORT) if port not in (*self.ports, *taken))

    def __repr__(self) -> str:
        return f"NetworkPlan(proxy_port={self.proxy_port}, allow={self.allow}, gateways={self.gateways}, ...)"


class Contact(Struct):
    host: str
    port: int
    allowed: bool
    requests: int = 0  # a tunnel that is not read counts as one
    bytes_sent: int = 0
    bytes_received: int = 0
    mode: str = ""  # `inspected`, or `opaque` if any connection was not read; empty if none was made
    methods: tuple[str, ...] = ()


class Url(Struct, frozen=True):
    tls: bool
    to: Destination
    path: str  # with its query

    @property
    def authority(self) -> str:
        return hosts.bracketed(self.to.host) if self.to.port == (443 if self.tls else 80) else str(self.to)


class GatewaySpec(Struct, frozen=True):
    """A gateway as a profile or a policy asks for it, before it has a port."""

    upstream: str
    source: str  # where the upstream was named, for error messages
    url_variables: tuple[str, ...]  # inside, each of them holds the local URL
    keys: tuple[str, ...]  # the variables whose real values go to the upstream
    placeholders: dict[str, str]  # what the command finds in them instead
    path: str = ""  # what the local URL ends in
    is_model: bool = False
    routes: tuple[str, ...] = ()  # the only methods and paths that pass, if any are listed
    signers: tuple[Signer, ...] = ()
    environ: Mapping[str, str] | None = None  # holds the keys, if sandboxrun's own environment does not

    def __repr__(self) -> str:
        return f"GatewaySpec(source={self.source}, ...)"


def parse_url(text: str) -> Url:
    match = re.fullmatch(r"(?ai:http(s?))://([^/?#]*)([!-~]*)", text)
    if not match or "#" in text:
        raise ValueError("it is not an http:// or https:// URL")
    secure, authority, path = match.groups()
    return Url(bool(secure), hosts.parse_destination(authority, 443 if secure else 80), "/" + path.removeprefix("/"))


def placeholder_for(name: str) -> str:
    return f"sandboxrun-placeholder-{name.lower().replace('_', '-')}-{os.urandom(10).hex()}"


def credential_gateways(policy: Policy, environ: Mapping[str, str]) -> Iterator[GatewaySpec]:
    """Yield one gateway for each URL variable of the policy's `credentials`."""
    placeholders: dict[str, str] = {}
    by_url: dict[str, list[Rule[Credential]]] = {}
    for rule in policy.credentials:
        credential, where = rule.value, f"{rule.source}: credentials"
        if not environ.get(credential.env, "").strip():
            raise UsageError(f"{where}: {credential.env} is not set", "set it in sandboxrun's own environment")
        if not credential.url_env:
            continue
        placeholders[credential.env] = placeholder_for(credential.env)
        group = by_url.setdefault(credential.url_env, [])
        group.append(rule)
        if credential.upstream != group[0].value.upstream or placeholders.keys() & by_url.keys():
            raise PolicyError(f"{where}: one variable is given two jobs", "give each upstream a url_env of its own")
    for url_variable, group in by_url.items():
        shown = {rule.value.env: placeholders[rule.value.env] for rule in group}
        source = f"{group[0].source}: credentials: upstream"
        yield GatewaySpec(group[0].value.upstream, source, (url_variable,), tuple(shown), shown)


def allowlist(policy: Policy) -> Allowlist:
    """Parse each layer's `network.allow`. A credential adds its hosts to the first, unless that names them itself."""
    first, *later = (each.values for each in policy.network.allow)
    named = [entry for entry in first if not str(entry).startswith("@")]
    implied = (entry for rule in policy.credentials for entry in rule.value.entries)
    first += tuple(entry for entry in implied if not any(hosts.share_a_host(entry, other) for other in named))
    return tuple(map(rules_of, (first, *later)))


def rules_of(entries: Iterable[str | HostEntry]) -> tuple[HostRule, ...]:
    return tuple(rule for entry in entries for rule in parse_rules(entry))


def plan_network(
    policy: Policy,
    environ: Mapping[str, str],
    specs: Sequence[GatewaySpec] = (),
    login_hosts: Sequence[str] = (),
    login_keys: Sequence[HostKey] = (),
) -> NetworkPlan:
    """Assign a port to the proxy and to each gateway. Every layer permits the hosts and routes of a login."""
    forwards = tuple(dict.fromkeys(rule.value for rule in policy.network.forward))
    listed = allowlist(policy)
    local = {
        rule.port: rule.host
        for rule in listed[0]
        if rule.host in LOOPBACK and rule.port and rule.port not in forwards
        if hosts.lists_exactly(listed, Destination(rule.host, rule.port))
    }
    ports = (port for port in count(_FIRST_PORT) if port not in (*forwards, *local))
    proxy_port, gateways = next(ports), []
    url = f"http://127.0.0.1:{proxy_port}"
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1,localhost,::1"}
    variables |= {name.lower(): value for name, value in variables.items()}
    has_model = bool(login_hosts or login_keys) or any(spec.is_model for spec in specs)
    for spec, port in zip(specs, ports, strict=False):
        gateways.append(_gateway(spec, port, spec.environ or environ, has_turns=spec.is_model or not has_model))
        variables |= spec.placeholders | dict.fromkeys(spec.url_variables, f"http://127.0.0.1:{port}{spec.path}")
    keys = (HostKey(rules_of(login_hosts), {}, is_model=True), *login_keys) if login_hosts else tuple(login_keys)
    implied = tuple(rule for key in keys for rule in key.rules)
    return NetworkPlan(
        proxy_port=proxy_port,
        allow=tuple(rules + implied for rules in listed),
        gateways=tuple(gateways),
        forwards=forwards,
        environ=environ,
        policy_file=None,
        guard=GuardPlan(policy.network.guard, policy.limits.turns, policy.limits.tokens),
        local=local,
        variables=variables,
        narrowed_by=tuple(str(allow.source).partition(":")[0] for allow in policy.network.allow[1:]),
        implied=implied,
        keys=keys,
        opaque=rules_of(entry.value for entry in policy.network.opaque),
    )


def _gateway(spec: GatewaySpec, port: int, environ: Mapping[str, str], *, has_turns: bool) -> Gateway:
    try:
        parse_url(spec.upstream)
    except ValueError as error:
        raise UsageError(f"{spec.source} cannot be used: {error}", "give the API's base URL") from None
    secrets = {spec.placeholders[key]: environ[key].strip() for key in spec.keys}
    return Gateway(port, spec.upstream, secrets, spec.is_model, has_turns, spec.routes, spec.signers)
