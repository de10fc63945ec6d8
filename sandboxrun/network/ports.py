"""Accepting connections on the ports of the sandbox's loopback."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

import socket
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.loop import Loop
from sandboxrun.network.plan import LOCKDOWN_SECONDS, Contact, Gateway, HostKey, NetworkPlan, Usage
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.network.egress import Egress


class PortServer(Struct):
    """Hands each connection to the proxy, which is loaded at the first one because most runs make none."""

    _plan: NetworkPlan
    _repository: Repository
    _loop: Loop
    _report: Callable[[Finding], None]
    _stop: Callable[[Finding], None]
    _egress: Egress | None = None
    usage: Usage = Usage()  # is known once the server is closed

    def serve(self, listeners: Sequence[socket.socket]) -> None:
        """Take one listening socket for each of the plan's ports, in their order."""
        for port, listener in zip(self._plan.ports, listeners, strict=True):
            listener.setblocking(False)
            self._loop.on_readable(listener.fileno(), partial(self._accept, port, listener))

    def close(self) -> tuple[Contact, ...]:
        """Cut every connection, and return the record of the hosts that the command tried."""
        egress, self._egress = self._egress, None
        if not egress:
            return ()
        contacts, self.usage = egress.close(), egress.meter.usage
        sources: tuple[Gateway | HostKey, ...] = (*self._plan.gateways, *self._plan.keys)
        for signer in (signer for each in sources for signer in each.signers):
            signer.wait()
        return contacts

    def _accept(self, port: int, listener: socket.socket) -> None:
        if self._egress is None:
            guard = replace(self._plan.guard, find_known=self._find_known, stop=self._stop)
            self._egress = Egress(replace(self._plan, guard=guard), self._report)
            self._loop.every(LOCKDOWN_SECONDS, self._egress.cut_locked_out, slowdown=1)
        with log.best_effort("accept a connection"):
            self._egress.serve(listener.accept()[0], port)

    def _find_known(self, data: bytes) -> set[str]:
        self._repository.catch_up()
        return {
            hit.what
            for hit in self._repository.known_secrets.find(data)
            if hit.secret and (hit.secret.is_certain or not self._repository.is_tracked(hit.secret))
        }
