"""What every run sets up in case it is needed: the thread for its live work starts only once there is some."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sandboxrun.fs.tree import FOLDER, opened
from sandboxrun.linux.libc import closing_fd
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.observers import Observers
from sandboxrun.threads import start_thread
from sandboxrun.workspace.repository import Repository

_GIT_SECONDS = 0.2
_GIT_FILES = ("HEAD", "logs/HEAD", "packed-refs", "refs/heads", "refs/tags", "FETCH_HEAD", "reftable")


class Inbox:
    """What the event loop hands to the thread. `wake` becomes readable when there is something new."""

    def __init__(self) -> None:
        self.wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.is_closed = self.has_git_changed = False
        self._changed: set[str] = set()
        self._lock = threading.Lock()

    def add_changes(self, paths: Iterable[str]) -> None:
        with self._lock:
            self._changed.update(paths)
            if not self.is_closed:
                os.eventfd_write(self.wake, 1)

    def take_changes(self) -> set[str]:
        with self._lock, suppress(BlockingIOError):
            changed, self._changed = self._changed, set()
            os.eventfd_read(self.wake)
        return changed

    def postpone(self) -> None:
        """Reset the `wake` descriptor, so that the thread can sleep. The user's changes stay queued for later."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wake)

    def stop(self) -> None:
        with self._lock:
            self.is_closed = True
            os.eventfd_write(self.wake, 1)


@contextmanager
def attending(
    repository: Repository,
    run: RunFolder,
    serve: Callable[[Observers, Inbox, socket.socket], None],
    observers: Observers,
) -> Iterator[None]:
    """While the command runs, have `serve` called on a thread as soon as a request or a change of the user's comes."""
    loop, inbox, threads = observers.supervisor.loop, Inbox(), list[threading.Thread]()
    with socket.socket(socket.AF_UNIX) as control, closing_fd(inbox.wake):
        with opened(os.path.dirname(run.control), FOLDER) as folder:
            control.bind(control_address(folder, run))
        control.listen()

        def start() -> None:
            for fd in (inbox.wake, control.fileno()):
                loop.forget(fd)
            threads.append(start_thread("live run", partial(serve, observers, inbox, control)))

        for fd in (inbox.wake, control.fileno()):
            loop.on_readable(fd, start)
        if observers.turns:
            start()
        if observers.turns or observers.workspace.overlays:
            observers.host.on_changes.append(inbox.add_changes)
            loop.every(_GIT_SECONDS, partial(_poll_git, repository, inbox, [repository.survey.started]))
        try:
            yield
        finally:
            inbox.stop()
            for thread in threads:
                thread.join()


def control_address(folder: int, run: RunFolder) -> str:
    """Name the socket by way of its open folder, since the whole path may be too long for a socket."""
    return f"/proc/self/fd/{folder}/{os.path.basename(run.control)}"


def _poll_git(repository: Repository, inbox: Inbox, latest: list[int]) -> None:
    folders = {folder for checkout in repository.checkouts for folder in (checkout.git_dir, checkout.common_dir)}
    for path in (f"{folder}/{name}" for folder in folders for name in _GIT_FILES):
        with suppress(OSError):  # most of them need not exist
            if (ctime := os.stat(path).st_ctime_ns) > latest[0]:
                latest[0], inbox.has_git_changed = ctime, True
                inbox.add_changes(())
