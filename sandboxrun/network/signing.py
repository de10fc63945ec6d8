"""Sending a request with the credentials of its signers, and once more if they are refused and can be renewed."""

from collections.abc import Callable

import h11

from sandboxrun.network.bodies import read_whole
from sandboxrun.network.destinations import unreachable
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.network.rewriting import Body
from sandboxrun.network.targets import Target

type Head = h11.Response | h11.InformationalResponse

_MAX_BODY = 1 << 27  # it is held in memory, to be signed and perhaps sent again


def send_signed(
    plan: NetworkPlan, target: Target, request: h11.Request, body: Body, send: Callable[[h11.Request, Body], Head]
) -> Head:
    if not target.signers:
        return send(request, body)
    data = read_whole(body, _MAX_BODY, target.url.to)
    first = _signed(plan, target, request, data, None)
    head = send(first, iter([data]))
    if head.status_code == 401 and (second := _signed(plan, target, request, data, first)) != first:
        return send(second, iter([data]))
    return head


def _signed(
    plan: NetworkPlan, target: Target, request: h11.Request, body: bytes, refused: h11.Request | None
) -> h11.Request:
    for signer in target.signers:
        changes = signer.sign(plan, request, body, refused)
        headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in changes]
        headers += ((name, value) for name, value in changes.items() if value)
        try:
            request = h11.Request(method=request.method, target=request.target, headers=headers)
        except h11.LocalProtocolError:  # its text would quote the key
            raise unreachable(target.url.to, "its key cannot stand in a header") from None
    return request
