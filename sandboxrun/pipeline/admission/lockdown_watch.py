"""Following lockdown during a run, on one connection and a thread of its own, so a slow ledger stalls nothing."""

import threading
import time
from contextlib import closing, suppress

from sandboxrun.errors import SandboxrunError
from sandboxrun.pipeline.admission.lockdown import exemptions
from sandboxrun.policy.hosts import HostRule
from sandboxrun.store.ledger import Ledger

_LOOK_SECONDS = 0.2
_TRUSTED_SECONDS = 5


class LockdownWatch:
    def __init__(self, ledger: Ledger) -> None:
        self._answer: tuple[tuple[HostRule, ...] | None, float] = ((), 0)  # and until when it is trusted
        self._looked, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, args=(ledger,), daemon=True).start()

    def _watch(self, ledger: Ledger) -> None:
        with closing(ledger):
            while not self._closed.is_set():
                try:
                    with suppress(SandboxrunError):
                        self._answer = (exemptions(ledger), time.monotonic() + _TRUSTED_SECONDS)
                finally:
                    self._looked.set()
                self._closed.wait(_LOOK_SECONDS)

    def exemptions(self) -> tuple[HostRule, ...] | None:
        """Waits for the first look. A ledger that has gone silent might say that lockdown is on."""
        self._looked.wait()
        exempt, expiry = self._answer
        return exempt if time.monotonic() < expiry else ()

    def is_on(self) -> bool:
        """Never waits."""
        return self._looked.is_set() and self.exemptions() is not None

    def close(self) -> None:
        self._closed.set()
        self._looked.set()
