"""The doors on the sandbox's loopback, and the guard behind them."""

import socket
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandboxrun.judge.findings import Finding
from sandboxrun.judge.secrets import Secret
from sandboxrun.network.plan import Contact, GuardPlan, Mode, NetworkPlan
from sandboxrun.pipeline.appraisal.secrets import known_secrets
from sandboxrun.pipeline.scene import Scene
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.units import parse_size
from sandboxrun.sandbox.supervisor import Supervisor
from sandboxrun.store.ledger import open_ledger
from sandboxrun.workspace.secrets import is_tracked

if TYPE_CHECKING:
    from sandboxrun.network.egress import Egress
    from sandboxrun.pipeline.admission.lockdown_watch import LockdownWatch

_LOCKDOWN_SECONDS = 0.25
_MODES: tuple[Mode, ...] = ("off", "passive", "enforce")


class Doors:
    """The proxy's code is loaded at the first connection, so a run with none never pays."""

    def __init__(self, plan: NetworkPlan, scene: Scene, supervisor: Supervisor, found: Callable[[Finding], None]):
        self._plan, self._scene, self._supervisor, self._found = plan, scene, supervisor, found
        self._egress: Egress | None = None
        self._lockdown: LockdownWatch | None = None
        self._is_harmless = cache(self._is_tracked)

    def open(self, port: int, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._supervisor.loop.on_readable(listener.fileno(), lambda: self._accept(port, listener))

    def _accept(self, port: int, listener: socket.socket) -> None:
        if self._egress is None:
            from sandboxrun.network.egress import Egress
            from sandboxrun.pipeline.admission.lockdown_watch import LockdownWatch

            self._lockdown = LockdownWatch(open_ledger(self._scene.run.state, self._scene.caller.environ))
            self._egress = Egress(replace(self._plan, guard=self._guard(self._lockdown)), self._found)
            self._supervisor.loop.every(_LOCKDOWN_SECONDS, self._heed_lockdown, share=1)
        try:
            connection, _ = listener.accept()
        except OSError:  # the client left first
            return
        self._egress.serve(connection, port)

    def _guard(self, lockdown: "LockdownWatch") -> GuardPlan:
        policy = self._scene.rules.policy
        types = (layer.settings.network.guard.content_types for layer in policy.layers)
        return GuardPlan(
            modes={name: _mode(policy, name, default) for name, default in GuardPlan().modes.items()},
            requests_per_minute=policy.lowest("network.guard.requests_per_minute"),
            max_body=policy.lowest("network.guard.max_body", parse_size),
            content_types=tuple(listed for listed in types if listed is not None),
            ban_after=policy.lowest("network.guard.ban_after"),
            turns=policy.lowest("limits.turns"),
            find_known=self._find_known,
            lockdown=lockdown.exemptions,
            stop=self._stop,
        )

    def _find_known(self, data: bytes) -> set[str]:
        from sandboxrun.agents.login import TOKEN_NAME  # the agent must send those to its model

        hits = (hit for hit in known_secrets(self._scene).find(data) if hit.secret and hit.secret.name != TOKEN_NAME)
        return {hit.what for hit in hits if hit.secret and not self._is_harmless(hit.secret)}

    def _is_tracked(self, secret: Secret) -> bool:
        return not secret.is_certain and is_tracked(self._scene.survey, self._scene.checkouts, secret.value)

    def _stop(self, finding: Finding) -> None:
        self._found(finding)
        self._supervisor.stop(gently=False)

    def _heed_lockdown(self) -> None:
        if self._egress and self._lockdown and self._lockdown.is_on():
            self._egress.cut_locked_out()

    def close(self) -> tuple[Contact, ...]:
        if self._lockdown:
            self._lockdown.close()
        egress, self._egress = self._egress, None
        return egress.close() if egress else ()


def _mode(policy: Policy, name: str, default: Mode) -> Mode:
    """The base chooses, and a later layer can only be stricter."""
    base, *later = (layer.get(f"network.guard.{name}") for layer in policy.layers)
    return max(base or default, *filter(None, later), "off", key=_MODES.index)
