"""Threads whose failure reaches the code that owns them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial


class ThreadGroup:
    """The failures of some threads. `failed` is a descriptor that becomes readable at the first one."""

    def __init__(self) -> None:
        self.failed = os.eventfd(0)
        self._failures: list[Exception] = []
        self._lock = threading.Lock()

    def take_failure(self) -> Exception | None:
        failures, self._failures = self._failures, []
        return next(iter(failures), None)

    def run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            with self._lock:
                if self.failed < 0:  # the group is closed, so the error goes to threading.excepthook
                    raise
                self._failures.append(error)
                os.eventfd_write(self.failed, 1)

    def close(self) -> None:
        with self._lock:
            os.close(self.failed)
            self.failed = -1


_current: ContextVar[ThreadGroup] = ContextVar("thread group")


@contextmanager
def thread_group() -> Iterator[ThreadGroup]:
    """Own every thread that is started in this block, and those that they start. Nested blocks share one group.

    The outermost block raises the first failure that nobody has taken.
    """
    if outer := _current.get(None):
        yield outer
        return
    token = _current.set(group := ThreadGroup())
    try:
        yield group
    finally:
        _current.reset(token)
        group.close()
    if failure := group.take_failure():
        raise failure


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Start a thread in the current group. Outside any group, its failure goes to `threading.excepthook`."""
    group = _current.get(None)
    target = partial(group.run, work) if group else work
    thread = threading.Thread(target=target, name=name, daemon=True, context=copy_context())
    thread.start()
    return thread
