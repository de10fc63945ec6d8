"""Absolute URLs, read with the same strict host parser as the policy."""

import re

from msgspec import Struct

from sandboxrun.policy.hosts import Destination, bracketed, parse_destination


class Url(Struct, frozen=True):
    tls: bool
    to: Destination
    path: str  # with its query

    @property
    def authority(self) -> str:
        return bracketed(self.to.host) if self.to.port == (443 if self.tls else 80) else str(self.to)


def parse_url(text: str) -> Url:
    match = re.fullmatch(r"(?ai:http(s?))://([^/?#]*)([!-~]*)", text)
    if not match or "#" in text:
        raise ValueError("it is not an http:// or https:// URL")
    secure, authority, path = match.groups()
    return Url(bool(secure), parse_destination(authority, 443 if secure else 80), "/" + path.removeprefix("/"))
