"""A request of sandboxrun's own, such as the refresh of a login. The end of a run does not cut it."""

import json
import socket
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlencode

from sandboxrun.network.destinations import Permit, Refusal, cause, unreachable
from sandboxrun.network.dial import Dialer, parent_proxy, resolve_name
from sandboxrun.network.plan import NetworkPlan, Url
from sandboxrun.network.sockets import OpenSockets
from sandboxrun.network.tls import upstream_context

_MAX_BYTES = 1 << 20


def post(plan: NetworkPlan, url: Url, fields: Mapping[str, str], *, as_json: bool) -> dict[str, Any]:
    """Return the JSON object of a reply with status 200, or raise a Refusal that quotes nothing of the exchange."""
    if plan.guard.is_locked_out(url.to):
        raise unreachable(url.to, "lockdown is on")
    kind, body = ("json", json.dumps(fields)) if as_json else ("x-www-form-urlencoded", urlencode(fields))
    headers = {"Host": url.authority, "Content-Type": f"application/{kind}", "User-Agent": "sandboxrun"}
    dialer = Dialer(plan, OpenSockets(), resolve_name, socket.socket.connect)
    proxy = parent_proxy(plan.environ, url.to, plain_http=False)
    try:
        with closing(HTTPConnection(url.to.host, url.to.port)) as connection:
            connection.sock = sock = dialer.dial(Permit(url.to, any_address=True), proxy, tunnel=True)
            if url.tls:
                connection.sock = upstream_context(plan.environ).wrap_socket(sock, server_hostname=url.to.host)
            connection.request("POST", url.path, body, headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise Refusal(502, f"{url.to} answered {reply.status}")
            return dict(json.loads(reply.read(_MAX_BYTES)))
    except OSError as error:
        raise unreachable(url.to, cause(error)) from None
    except HTTPException, ValueError, TypeError, RecursionError:
        raise unreachable(url.to, "its reply is not a JSON object") from None
