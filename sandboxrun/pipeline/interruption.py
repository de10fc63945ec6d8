"""A signal, or a cancellation, that comes while no command is running to take it."""

import os
import select
import signal

from msgspec.structs import replace

from sandboxrun.sandbox.supervisor import Interrupts
from sandboxrun.store.report import Report


class Interrupted(SystemExit):
    """Before the command started."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def pending_signal(interrupts: Interrupts | None) -> int:
    """0 for none. It stays pending."""
    if not interrupts:
        return 0
    waiting = select.poll()
    waiting.register(interrupts.reader, select.POLLIN)
    if not waiting.poll(0):
        return 0
    interrupts.send(number := os.read(interrupts.reader, 1)[0])
    return number


def cut_short(report: Report, number: int) -> Report:
    note = f"interrupted by {signal.Signals(number).name}"
    return replace(report, outcome="failed", exit_code=128 + number, notes=(*report.notes, note))
