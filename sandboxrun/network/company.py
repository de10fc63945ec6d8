"""A company's own proxy, as sandboxrun's environment describes it."""

import re
from base64 import b64encode
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from sandboxrun.network.refusal import unreachable
from sandboxrun.network.urls import parse_url
from sandboxrun.policy.hosts import Destination, is_address


class CompanyProxy(Struct, frozen=True):
    at: Destination
    login: bytes = b""  # user:password

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + b64encode(self.login))] if self.login else []

    @property
    def secrets(self) -> list[bytes]:
        user, _, password = self.login.partition(b":")
        return [self.login, password or user] if self.login else []

    def __repr__(self) -> str:
        return f"CompanyProxy(at={self.at})"


def company_proxy(environ: Mapping[str, str], to: Destination, *, plain_http: bool) -> CompanyProxy | None:
    names = ("http_proxy" if plain_http else "https_proxy", "all_proxy")
    variable = next((each for name in names for each in (name, name.upper()) if environ.get(each)), None)
    exempt = re.findall(r"[^,\s]+", (environ.get("no_proxy") or environ.get("NO_PROXY", "")).lower())
    if variable is None or _is_loopback(to.host) or any(_exempts(entry, to) for entry in exempt):
        return None
    try:
        return _parse(environ[variable])
    except ValueError:  # its text could quote the password
        raise unreachable(to, f"{variable} must read http://[USER:PASSWORD@]HOST:PORT") from None


def _parse(value: str) -> CompanyProxy:
    scheme, _, rest = value.strip().rpartition("://")
    if scheme.lower() not in ("", "http"):
        raise ValueError(scheme)
    login, _, authority = rest.rpartition("@")
    if login and ":" not in login:
        login += ":"
    return CompanyProxy(parse_url(f"http://{authority}").to, unquote_to_bytes(login))


def _is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback if is_address(host) else host.rpartition(".")[2] == "localhost"


def _exempts(entry: str, to: Destination) -> bool:
    """One NO_PROXY entry: `*`, an address or a range, or a name with all below it; perhaps with a port."""
    if entry in ("*", to.host):
        return True
    name = entry.removesuffix(f":{to.port}").strip("[]*.")
    if not is_address(to.host):
        return f".{to.host}".endswith(f".{name}")
    try:
        return ip_address(to.host) in ip_network(name, strict=False)
    except ValueError:
        return False
