"""Strict parsing of host names, and the `network.allow` rules that match them."""

import re
from itertools import product
from typing import Annotated
lazy from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.policy.presets import PRESETS, READING_METHODS, READING_POSTS
from sandboxrun.policy.values import Methods, UrlPaths

DEFAULT_PORTS = (443, 80)

# These are not public, although some versions of `ipaddress` say that they are. The first is Azure's metadata service.
_NOT_PUBLIC = ("168.63.129.16/32", "192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")


class Destination(Struct, frozen=True):
    host: str  # in the form that parse_host returns
    port: int

    def __str__(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"


class HostRule(Struct, frozen=True):
    host: str
    port: int | None = None  # None stands for DEFAULT_PORTS
    wildcard: bool = False  # every name under `host`, but not `host` itself
    methods: tuple[str, ...] | None = None  # None permits any
    paths: tuple[str, ...] | None = None

    @property
    def is_limited(self) -> bool:
        return self.methods is not None or self.paths is not None

    def names_exactly(self, to: Destination) -> bool:
        return (self.host, self.port, self.wildcard) == (to.host, to.port, False)

    @property
    def ports(self) -> tuple[int, ...]:
        return DEFAULT_PORTS if self.port is None else (self.port,)

    def matches(self, to: Destination) -> bool:
        return to.port in self.ports and (to.host.endswith(f".{self.host}") if self.wildcard else to.host == self.host)


class HostEntry(Struct, frozen=True):
    """An entry of `network.allow` that permits only some requests."""

    host: str
    methods: Methods | None = None
    paths: UrlPaths | None = None

    def __post_init__(self) -> None:
        check_single_host(self.host)
        if () in (self.methods, self.paths):
            raise ValueError("an empty list would permit nothing; list something, or leave the key out")

    def __str__(self) -> str:
        return " ".join((*(self.methods or ()), self.host, *(self.paths or ())))


type Allowlist = tuple[tuple[HostRule, ...], ...]  # one list for each layer of the policy


def permits(allow: Allowlist, to: Destination) -> bool:
    return bool(allow) and all(any(rule.matches(to) for rule in rules) for rules in allow)


def lists_exactly(allow: Allowlist, to: Destination) -> bool:
    """Tell whether every layer names this exact `host:port`, which permits private addresses."""
    return bool(allow) and all(any(rule.names_exactly(to) for rule in rules) for rules in allow)


def permits_anything(allow: Allowlist, to: Destination) -> bool:
    """Tell whether no layer limits the methods or paths of a destination."""
    return permits(tuple(tuple(rule for rule in rules if not rule.is_limited) for rules in allow), to)


def entry_for(to: Destination) -> str:
    """Return the plainest `network.allow` entry that permits a destination."""
    return bracketed(to.host) if to.port in DEFAULT_PORTS and not is_internal(to.host) else str(to)


def check_single_host(entry: str) -> None:
    if entry.startswith("@"):
        raise ValueError("a preset cannot stand here; name each host")
    parse_rules(entry)


def parse_rules(entry: str | HostEntry) -> tuple[HostRule, ...]:
    """Return the rules for one `network.allow` entry, or raise ValueError with the cause and the fix."""
    if isinstance(entry, HostEntry):
        return (replace(parse_rules(entry.host)[0], methods=entry.methods, paths=entry.paths),)
    if entry.startswith("@"):
        if entry not in PRESETS:
            raise ValueError(f"{entry!r} is not a preset; use one of {', '.join(PRESETS)}")
        reads = [HostEntry(host, READING_METHODS) for host in PRESETS[entry]]
        posts = [HostEntry(host, ("POST",), READING_POSTS[host]) for host in PRESETS[entry] if host in READING_POSTS]
        return tuple(rule for member in (*reads, *posts) for rule in parse_rules(member))
    if "://" in entry:
        authority = re.split("[/?#]", entry.partition("://")[2])[0].rpartition("@")[2]
        raise ValueError(f"a URL is not a host; write only its host, {authority!r}")
    if "/" in entry:
        raise ValueError(f"{entry!r} has a path or is a range; list each host alone, as host or host:port")
    authority = entry.removeprefix("*.")
    wildcard = authority != entry
    if "*" in authority or (wildcard and not authority):
        raise ValueError(f"{entry!r} is too wide; name the host, or the names under one as in '*.example.com'")
    host, port = parse_authority(authority)
    if wildcard and is_address(host):
        raise ValueError(f"{entry!r} puts a wildcard on an address; list each address alone")
    if is_internal(host) and (wildcard or port is None):
        raise ValueError(f"{entry!r} is loopback or private, so it needs its exact port: '{bracketed(host)}:PORT'")
    return (HostRule(host, port, wildcard),)


def parse_destination(authority: str, default_port: int | None = None) -> Destination:
    host, port = parse_authority(authority)
    port = port or default_port
    if port is None:
        raise ValueError(f"{authority!r} has no port; write host:port")
    return Destination(host, port)


def parse_authority(authority: str) -> tuple[str, int | None]:
    if "@" in authority:
        raise ValueError("a user name or password stands before the host; write only the host")
    match = re.fullmatch(r"(\[[^\]]*\]|[^:]*)(?::([^:]*))?", authority)
    if not match:
        raise ValueError(f"{authority!r} is not host or host:port; an IPv6 address is written '[ADDRESS]:PORT'")
    host, port = match.groups()
    if port is not None and not (re.fullmatch("[1-9][0-9]{0,4}", port) and int(port) < 65536):
        raise ValueError(f"{authority!r} has a bad port; use a number from 1 to 65535")
    return parse_host(host), None if port is None else int(port)


def parse_host(text: str) -> str:
    """Return a host's canonical form: lower case, with no trailing dot or brackets, and IPv4 unmapped from IPv6."""
    if not text.isascii():  # the versions of IDNA disagree, so a guess could name another host than the client's
        raise ValueError(f"{text!r} is not ASCII; write an international name in its xn-- form")
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    # Resolvers read 127.1, 2130706433 and 0x7f.1 as addresses, so no name ends in a number.
    if text.startswith("[") or re.fullmatch("[0-9]+|0x[0-9a-f]*", labels[-1]):
        return _parse_address(text)
    if len(name) > 253 or not all(re.fullmatch("(?!-)[a-z0-9_-]{1,63}(?<!-)", label) for label in labels):
        raise ValueError(f"{text!r} is not a host name; use letters, digits and hyphens, joined by dots")
    return name


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_address(host: str) -> bool:
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_internal(host: str) -> bool:
    """Tell whether a parsed host is known, without resolving it, to be outside the public internet."""
    if not is_address(host):
        return host.rpartition(".")[2] == "localhost"
    address = ip_address(host)
    if address in ip_network("::ffff:0:0/96") or address in ip_network("64:ff9b::/96"):  # IPv4-mapped, or NAT64
        address = IPv4Address(address.packed[-4:])
    return (
        not address.is_global
        or address.is_multicast
        or (address.version == 6 and address not in ip_network("2000::/3"))
        or any(address in ip_network(network) for network in _NOT_PUBLIC)
    )


def share_a_host(one: str | HostEntry, other: str | HostEntry) -> bool:
    """Tell whether any destination matches both of these `network.allow` entries."""
    for first, second in product(parse_rules(one), parse_rules(other)):
        for wide, narrow in ((first, second), (second, first)):
            host = f"any-name.{narrow.host}" if narrow.wildcard else narrow.host
            if any(wide.matches(Destination(host, port)) for port in narrow.ports):
                return True
    return False


def _parse_address(text: str) -> str:
    try:
        if re.fullmatch(r"\[[0-9A-Fa-f:.]+\]", text):
            address = IPv6Address(text[1:-1])
            return str(address.ipv4_mapped or address)
        return str(IPv4Address(text))
    except ValueError:
        raise ValueError(f"{text!r} is not an address; write four decimal numbers, or IPv6 in brackets") from None


SingleHost = Annotated[str, check_single_host]
