"""Tracking which records each sink lacks. The trail itself is the queue, and an outbox holds bookmarks into it."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct

from sandboxrun import log
from sandboxrun.audit.chain import FIRST
from sandboxrun.audit.reader import Record, Trail, open_trail, parse
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs import durable, stored
from sandboxrun.fs.durable import locked
from sandboxrun.policy.items import Sink


class Address(Struct, frozen=True):
    sink: Sink
    repo: str


class Bookmarks(Struct):
    bookmarks: dict[str, tuple[int, str]] = {}  # by policy hash, so that a policy that joins late misses nothing
    problem: str | None = None


class Delivery(Struct):
    sink: str
    repo: str
    outbox: str
    sent: int = 0
    waiting: int = 0
    problem: str | None = None


def subscribe(state: str, address: Address, policy_hash: str | None) -> str:
    """Subscribe the sink to the repository's records under this policy, and return the folder of its outbox."""
    folder = os.path.join(state, "sinks", hashlib.sha256(stored.to_json(address).encode()).hexdigest()[:20])
    marker = f"{folder}/policies/{policy_hash}"
    if policy_hash and not os.path.exists(marker):
        os.makedirs(f"{folder}/policies", 0o700, exist_ok=True)
        stored.save(f"{folder}/address.json", address)
        durable.replace(marker, b"")
        for parent in (os.path.dirname(folder), state):
            durable.sync_folder(parent)
    return folder


def outboxes(state: str) -> list[str]:
    parent = os.path.join(state, "sinks")
    folders = [f"{parent}/{name}" for name in sorted(os.listdir(parent))] if os.path.isdir(parent) else []
    return [folder for folder in folders if os.path.exists(f"{folder}/address.json")]


def address_of(folder: str) -> Address:
    return stored.load(f"{folder}/address.json", Address)


def progress_of(folder: str) -> Bookmarks:
    # Starting again from the top repeats records, but loses none.
    with log.best_effort("read a sink's progress", SandboxrunError), suppress(FileNotFoundError):
        return stored.load(f"{folder}/progress.json", Bookmarks)
    return Bookmarks()


def drain(state: str, folder: str, send: Callable[[bytes, Record], None], *, wait: bool = True) -> Delivery:
    """Send the pending records in order, up to the first failure.

    Without `wait`, this raises BlockingIOError if another process is already waiting to send them.
    """
    with ExitStack() as stack:
        with locked(f"{folder}/policies", wait=wait):  # whoever waits here will see every record written so far
            stack.enter_context(locked(folder))
        return _drain(stack.enter_context(open_trail(state)), folder, send)


def _drain(trail: Trail, folder: str, send: Callable[[bytes, Record], None]) -> Delivery:
    address, progress = address_of(folder), progress_of(folder)
    policies = os.listdir(f"{folder}/policies")
    starts = {policy: trail.resume(progress.bookmarks.get(policy, (0, FIRST))) for policy in policies}
    delivery, done = Delivery(address.sink.name, address.repo, folder), 0

    def save() -> None:
        bookmarks = {policy: trail.bookmark(max(start, done)) for policy, start in starts.items()}
        stored.save(f"{folder}/progress.json", Bookmarks(bookmarks, delivery.problem))

    for end, line in trail.lines(min(starts.values(), default=trail.end)):
        record = parse(line) or {}
        if _is_pending(record, end, address.repo, starts):
            if not delivery.problem:
                try:
                    send(line, record)
                    delivery.sent, done = delivery.sent + 1, end
                    save()
                except SandboxrunError as error:
                    delivery.problem = error.message
            delivery.waiting += bool(delivery.problem)
        elif not delivery.problem:
            done = end
    save()
    return delivery


def _is_pending(record: Record, end: int, repo: str, starts: dict[str, int]) -> bool:
    if "hash" in record and "policy_hash" not in record:  # it was made under no policy, as a drop or a grant is
        return record.get("repo", repo) == repo and end > max(starts.values())
    return record.get("repo") == repo and end > starts.get(str(record.get("policy_hash")), end)
