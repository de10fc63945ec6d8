"""Looking at many files with two processes. Threads gain nothing there, since each short call hands over the GIL."""

import marshal
import os
from collections.abc import Callable, Sequence

from sandboxrun.linux.libc import memory_file
from sandboxrun.linux.process import Child, Send

_FEWEST_SHARED = 2000  # a fork takes as long as a thousand calls of stat


def select(keeps: Callable[[str], bool], paths: Sequence[str]) -> list[str]:
    """Return the paths that pass a test, which must raise no error and change nothing."""
    if len(paths) < _FEWEST_SHARED or os.process_cpu_count() == 1:
        return [*filter(keeps, paths)]

    def test_half(send: Send) -> None:
        with memory_file(marshal.dumps([*filter(keeps, paths[1::2])])) as answer:
            send([answer.fileno()])

    try:
        helper = Child(test_half)
    except OSError:  # the machine has no process to spare
        return [*filter(keeps, paths)]
    try:
        kept = [*filter(keeps, paths[::2])]
        with open(helper.descriptors()[0], "rb") as answer:
            return [*kept, *marshal.loads(answer.read())]
    finally:
        helper.abandon()
