"""What a run contacted and what it was refused, in bounded memory."""

import threading
from collections import Counter
from collections.abc import Callable

from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Contact
from sandboxrun.network.refusal import Refusal
from sandboxrun.policy.hosts import Destination

# Each kind has a bound of its own, so that a flood of one cannot hide another.
MAX_CONTACTS = 1000  # allowed; denied
MAX_FINDINGS = 50  # for each rule


class Ledger:
    def __init__(self, notify: Callable[[Finding], None]) -> None:
        self._notify = notify
        self._lock = threading.Lock()
        self._contacts: dict[bool, dict[Destination, Counter[str]]] = {True: {}, False: {}}
        self._told: dict[str, set[object]] = {}
        self._silent = False

    def count(self, to: Destination, sent: int = 0, received: int = 0, requests: int = 0, allowed: bool = True) -> None:
        with self._lock:
            contacts = self._contacts[allowed]
            if to not in contacts and len(contacts) < MAX_CONTACTS:
                contacts[to] = Counter()
            if to in contacts:
                contacts[to].update(requests=requests, sent=sent, received=received)
                return
        self._tell("builtin.network.report", "full", f"more than {MAX_CONTACTS} hosts; the report lists the first")

    def refuse(self, refusal: Refusal) -> None:
        if refusal.to:
            denied = refusal.status != 502
            self.count(refusal.to, requests=int(denied), allowed=not denied)
        self._tell(refusal.rule, (refusal.status, refusal.to or refusal.message), refusal.message)

    def silence(self) -> None:
        """What fails from now on fails because the run has ended."""
        self._silent = True

    def contacts(self) -> tuple[Contact, ...]:
        with self._lock:
            return tuple(
                Contact(to.host, to.port, allowed, totals["requests"], totals["sent"], totals["received"])
                for allowed, contacts in self._contacts.items()
                for to, totals in contacts.items()
            )

    def _tell(self, rule: str, subject: object, message: str) -> None:
        with self._lock:
            told = self._told.setdefault(rule, set())
            if self._silent or subject in told or len(told) > MAX_FINDINGS:
                return
            told.add(subject)
            if len(told) > MAX_FINDINGS:
                message = f"more than {MAX_FINDINGS} findings under this rule; the rest are not shown"
        self._notify(Finding(rule=rule, action="warn", message=message))
