"""Letting the host reach the servers that the command starts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from sandboxrun.sandbox.backends import Sandbox
from sandboxrun.sandbox.supervisor import Supervisor
lazy from sandboxrun.network.hints import ServerWatch
lazy from sandboxrun.network.ingress import Ingress, listen_on_host

_FIRST_LOOK_SECONDS = 1


@contextmanager
def published(
    ports: Sequence[int], sandbox: Sandbox, supervisor: Supervisor, lockdown: Callable[[], object]
) -> Iterator[None]:
    """Serve the ports on the host's loopback, and point out other servers. `lockdown` returns None while it is off."""

    def watch_servers() -> None:
        known = {*ports, *sandbox.plan.ports}
        ServerWatch(sandbox.servers, known, sandbox.shares_network, supervisor.loop, supervisor.report).look()

    supervisor.loop.after(_FIRST_LOOK_SECONDS, watch_servers)
    with ExitStack() as stack:
        if ports:
            listeners = listen_on_host(ports, sandbox.plan.ports, stack)
            ingress = Ingress(sandbox.publish(ports), lockdown, supervisor.loop)
            stack.enter_context(closing(ingress)).serve(listeners)
        yield
