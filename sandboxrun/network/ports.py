"""Accepting connections on the ports of the sandbox's loopback."""

import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.loop import Loop
from sandboxrun.network.plan import Contact, NetworkPlan
from sandboxrun.secrets.detectors import Secret
from sandboxrun.workspace.repository import Repository

if TYPE_CHECKING:
    from sandboxrun.network.egress import Egress

_LOCKDOWN_SECONDS = 0.25


class PortServer:
    """Hands each connection to the proxy. Its code is loaded at the first connection, which most runs never make."""

    def __init__(
        self,
        plan: NetworkPlan,
        repository: Repository,
        loop: Loop,
        report: Callable[[Finding], None],
        stop: Callable[[Finding], None],
    ) -> None:
        self._plan = replace(plan, guard=replace(plan.guard, find_known=self._find_known, stop=stop))
        self._repository, self._loop, self._report = repository, loop, report
        self._egress: Egress | None = None

    def serve(self, listeners: Sequence[socket.socket]) -> None:
        """Take one listening socket for each of the plan's ports, in their order."""
        for port, listener in zip(self._plan.ports, listeners, strict=True):
            listener.setblocking(False)
            self._loop.on_readable(listener.fileno(), partial(self._accept, port, listener))

    def _accept(self, port: int, listener: socket.socket) -> None:
        if self._egress is None:
            from sandboxrun.network.egress import Egress

            self._egress = Egress(self._plan, self._report)
            self._loop.every(_LOCKDOWN_SECONDS, self._egress.cut_locked_out, share=1)
        with log.best_effort("accept a connection"):
            self._egress.serve(listener.accept()[0], port)

    def _find_known(self, data: bytes) -> set[str]:
        return {
            hit.what for hit in self._repository.known_secrets.find(data) if hit.secret and self._blocks(hit.secret)
        }

    def _blocks(self, secret: Secret) -> bool:
        return not secret.is_login_token and (secret.is_certain or not self._repository.is_tracked(secret))

    def close(self) -> tuple[Contact, ...]:
        """Cut every connection, and return the record of the hosts that the command tried."""
        egress, self._egress = self._egress, None
        return egress.close() if egress else ()
