"""The record of the hosts that a run contacted and the requests that were refused, kept in bounded memory."""

import threading
from collections.abc import Callable, Container

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.judge.findings import Action, Finding
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.plan import Contact
from sandboxrun.policy.hosts import Destination

# Each kind has a bound of its own, so that a flood of one cannot hide another.
MAX_CONTACTS = 1000  # for allowed hosts, and again for denied ones
MAX_FINDINGS = 50  # for each rule
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")  # those that are recorded


class TrafficLog:
    def __init__(self, notify: Callable[[Finding], None], quiet: Container[str] = ()) -> None:
        self._notify, self._quiet = notify, quiet
        self._lock = threading.Lock()
        self._contacts: dict[bool, dict[Destination, Contact]] = {True: {}, False: {}}
        self._reported: dict[tuple[str, Action], set[object]] = {}
        self._silent = False

    def count(
        self,
        to: Destination,
        sent: int = 0,
        received: int = 0,
        requests: int = 0,
        allowed: bool = True,
        *,
        mode: str = "",
        method: str = "",
    ) -> None:
        with self._lock:
            contacts = self._contacts[allowed]
            if to not in contacts and len(contacts) < MAX_CONTACTS:
                contacts[to] = Contact(to.host, to.port, allowed)
                log.debug(f"{'allowed' if allowed else 'denied'} a connection to {to}")
            if contact := contacts.get(to):
                contact.requests += requests
                contact.bytes_sent += sent
                contact.bytes_received += received
                contact.mode = max(contact.mode, mode)  # `opaque` sorts last
                if method in _METHODS and method not in contact.methods:
                    contact.methods += (method,)
                return
        self.report("builtin.network.report", "full", f"more than {MAX_CONTACTS} hosts; the report lists the first")

    def has_requests(self, to: Destination) -> bool:
        return bool((contact := self._contacts[True].get(to)) and contact.requests)

    def refuse(self, refusal: Refusal) -> None:
        if refusal.to:
            denied = refusal.status != 502
            self.count(refusal.to, requests=int(denied), allowed=not denied)
        is_unlisted = (refusal.status, refusal.rule) == (403, "network.allow")
        if not (is_unlisted and refusal.to and refusal.to.host in self._quiet):
            subject = (refusal.status, refusal.to or refusal.message)
            self.report(refusal.rule, subject, refusal.message, refusal.action)

    def silence(self) -> None:
        """Stop reporting all but the guard's findings, since what fails from now on fails because the run has ended."""
        self._silent = True

    def contacts(self) -> tuple[Contact, ...]:
        with self._lock:
            return tuple(replace(contact) for contacts in self._contacts.values() for contact in contacts.values())

    def report(self, rule: str, subject: object, message: str, action: Action = "warn") -> None:
        """Report a finding, but only once for each rule, action and subject."""
        with self._lock:
            seen = self._reported.setdefault((rule, action), set())
            is_silenced = self._silent and not rule.startswith(("network.guard", "network.opaque"))
            if is_silenced or subject in seen or len(seen) > MAX_FINDINGS:
                return
            seen.add(subject)
            if len(seen) > MAX_FINDINGS:
                message = f"more than {MAX_FINDINGS} findings under this rule; the rest are not shown"
        self._notify(Finding(rule=rule, action=action, message=message))
