"""An event loop for descriptors and timers, which runs on the calling thread."""

import heapq
import select
import time
from collections.abc import Callable
from itertools import count

type Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._readers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = count()  # breaks ties, since callbacks cannot be compared

    def on_readable(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = callback
        self._poller.register(fd, select.POLLIN)

    def forget(self, fd: int) -> None:
        del self._readers[fd]
        self._poller.unregister(fd)

    def in_batches(self, fd: int, callback: Callback, rest: float) -> None:
        """Call back when `fd` is readable, then pause for `rest` seconds, so a busy writer wakes us less often."""

        def batch() -> None:
            self.forget(fd)
            callback()
            self.after(rest, lambda: self.on_readable(fd, batch))

        self.on_readable(fd, batch)

    def after(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def every(self, seconds: float, callback: Callback, slowdown: int = 10) -> None:
        """Call back repeatedly. A slow callback stretches the interval, to take about 1/`slowdown` of the time."""

        def tick() -> None:
            began = time.monotonic()
            callback()
            self.after(max(seconds, slowdown * (time.monotonic() - began)), tick)

        self.after(seconds, tick)

    def run_until_readable(self, last: int) -> None:
        self._poller.register(last, select.POLLIN)
        while True:
            timeout = None
            if self._timers:
                seconds = self._timers[0][0] - time.monotonic()
                timeout = min(max(seconds, 0), 3600) * 1000
            for fd, _ in self._poller.poll(timeout):
                if fd == last:
                    return
                if fd in self._readers:
                    self._readers[fd]()
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()
