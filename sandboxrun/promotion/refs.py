"""The part of a transaction that moves references and the index. Git's lock on the index is held throughout."""

import os
from collections.abc import Iterator, Sequence

from sandboxrun.errors import HostError
from sandboxrun.git.refs import GitUpdate, short_name
from sandboxrun.git.updates import (
    clear_stale_locks,
    is_begun,
    lock_index,
    move,
    obstacles,
    unlock_index,
    wait_for_locks,
)
from sandboxrun.judge.findings import Finding
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.journal import Journal, PromotionSite
from sandboxrun.repo.git import Checkout, open_checkouts


def check_refs(site: PromotionSite, updates: Sequence[GitUpdate]) -> None:
    """Raise unless every update can be made. This changes nothing."""
    findings = []
    for checkout, update in _opened(site, updates):
        wait_for_locks(checkout, update)
        where = f" in {update.checkout}" if update.checkout else ""
        for ref, reason in obstacles(checkout, update):
            findings.append(Finding("builtin.conflict", "refuse", f"{short_name(ref)}{where} {reason}"))
    if findings:
        raise Conflict(findings)


def lock_refs(site: PromotionSite, journal: Journal) -> None:
    for checkout, _ in _opened(site, journal.git):
        lock_index(checkout, journal.id)


def move_refs(site: PromotionSite, journal: Journal) -> None:
    message = f"sandboxrun: {'undo' if journal.undoing else 'land'} run {site.run.rpartition('-')[2]}"
    for checkout, update in _opened(site, journal.git):
        if moved := move(checkout, update, message):
            raise Conflict(Finding("builtin.conflict", "refuse", f"{ref} has moved meanwhile") for ref in moved)


def move_refs_back(site: PromotionSite, journal: Journal) -> list[str]:
    """Reverse whatever was done, and return the references that someone has moved since."""
    spared = []
    for checkout, update in _opened(site, journal.git):
        if not is_begun(checkout, update, journal.id):
            continue
        lock_index(checkout, journal.id)
        clear_stale_locks(checkout, update, os.stat(site.journal_file).st_mtime)
        spared += move(checkout, update.reversed(), "sandboxrun: roll back")
    return spared


def unlock_refs(site: PromotionSite, journal: Journal) -> None:
    for checkout, _ in _opened(site, journal.git):
        unlock_index(checkout, journal.id)


def _opened(site: PromotionSite, updates: Sequence[GitUpdate]) -> Iterator[tuple[Checkout, GitUpdate]]:
    for update in updates:
        if not (found := open_checkouts(site.repo, [update.checkout], site.environ)):
            place = os.path.join(site.repo, update.checkout)
            raise HostError(f"git cannot open {place}", "restore that repository, and put git on PATH")
        yield found[0], update
