"""The log that `--verbose` prints. Its lines go to a `Caller`, which redacts them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

writers: list[Callable[[str], None]] = []
_is_writing: ContextVar[bool] = ContextVar("is writing", default=False)


def debug(message: str) -> None:
    if writers and not _is_writing.get():  # redacting a line reads files, which may log in turn
        token = _is_writing.set(True)
        try:
            for write in writers:
                write(message)
        finally:
            _is_writing.reset(token)


@contextmanager
def best_effort(action: str, *errors: type[Exception]) -> Iterator[None]:
    """Log a failure of the block and carry on. This catches the given errors, or by default OSError."""
    caught = errors or (OSError,)
    try:
        yield
    except caught as error:
        debug(f"could not {action}: {error}")
