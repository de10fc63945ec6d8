"""Reading inotify events, with watchdog. It is loaded at the first event, since it costs a fifth of a short run."""

from watchdog.observers.inotify_c import InotifyEvent, InotifyFD


class Events(InotifyFD):
    """Read from the supervisor's loop. watchdog's own threads drop pending events when they stop."""

    def __init__(self, fd: int) -> None:
        """Takes over the descriptor."""
        self._create_inotify_fd = lambda: fd  # type: ignore[method-assign]
        super().__init__()

    def pending(self) -> list[InotifyEvent]:
        return self.read_events() if self._check_inotify_fd(0) else []

    def close(self) -> None:
        self._close_resources()
